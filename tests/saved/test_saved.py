"""Models saved by every release open, and predict what they did."""

import gzip
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sklaplace._bridge.saving import FORMAT_VERSION
from tests.saved.make import rows
from tests.support import everything

HERE = Path(__file__).parent
SAVED = sorted(str(path.relative_to(HERE).with_suffix("")) for path in HERE.glob("format*/*.txt"))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("name", SAVED)
def test_a_saved_model_predicts_the_same(name):
    model = pickle.loads(gzip.decompress((HERE / f"{name}.pickle.gz").read_bytes()))
    result = everything(model, rows(name.endswith("raw"), 1)[:4])
    assert_allclose(result, np.loadtxt(HERE / f"{name}.txt"), rtol=1e-6, atol=1e-9)


def test_the_present_format_has_saved_models():
    assert (HERE / f"format{FORMAT_VERSION}").is_dir()
