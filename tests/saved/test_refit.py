"""Models fitted today under the defaults of release 0.1.0 say what that release's did."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.saved.refit import PORTABLE, record, worst_difference

RECORDED = Path(__file__).with_name("refit_074f626.npz")


@pytest.mark.parametrize("name", PORTABLE)
def test_a_refitted_model_matches_the_release(name):
    with np.load(RECORDED) as recorded:
        size, where = worst_difference(
            record(replace(PORTABLE[name], as_released=True)), recorded[name]
        )
    assert size < 1e-5, where  # Other processors' instructions account for up to 3e-7.
