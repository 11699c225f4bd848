import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from skorch import NeuralNet
from threadpoolctl import threadpool_limits

from sklaplace._training.cache import PROCESS_CACHE
from sklaplace._training.search import Search, belonging_to

settings.register_profile("quick", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
threadpool_limits(1)  # The workers of `pytest -n` would otherwise fight over the cores.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Deterministic cuBLAS may ask for it.


@pytest.fixture(scope="session")
def data_home():
    """The folder of real data sets. Tests that ask for it skip where there is none."""
    if not os.environ.get("SKLAPLACE_DATA"):
        pytest.skip("SKLAPLACE_DATA is not set")
    return Path(os.environ["SKLAPLACE_DATA"])


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture
def trainings(monkeypatch):
    """Empty the cache, and list the number of rows of each skorch training from here on."""
    PROCESS_CACHE.clear()
    sizes, fit_loop = [], NeuralNet.fit_loop

    def counting(self, X, *args, **kwargs):
        sizes.append(X.shape[0])
        return fit_loop(self, X, *args, **kwargs)

    monkeypatch.setattr(NeuralNet, "fit_loop", counting)
    return sizes


@pytest.fixture
def one_search():
    """Make all the test's fits candidates of one search, which may share a user's trained net."""
    with belonging_to(Search()):
        yield
