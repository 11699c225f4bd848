"""Models saved by every release open, and predict what they did."""

import gzip
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sklaplace
from sklaplace._saving.state import FORMAT_VERSION
from tests.saved.make import models, rows
from tests.support import everything

HERE = Path(__file__).parent
SAVED = sorted(str(path.relative_to(HERE).with_suffix("")) for path in HERE.glob("format*/*.txt"))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("name", SAVED)
def test_a_saved_model_predicts_the_same(name):
    model = pickle.loads(gzip.decompress((HERE / f"{name}.pickle.gz").read_bytes()))
    result = everything(model, rows(name.endswith("raw"), 1)[:4])
    assert_allclose(result, np.loadtxt(HERE / f"{name}.txt"), rtol=1e-4, atol=1e-7)


def test_the_present_format_has_every_estimator():
    saved = {
        type(model).__name__
        for name, model in models().items()
        if f"format{FORMAT_VERSION}/{name}" in SAVED
    }
    assert saved == {
        name for name in sklaplace.__all__ if hasattr(getattr(sklaplace, name), "predict")
    }
