"""Models fitted today under the defaults of release 0.1.0 say what that release's did."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from sklaplace._methods.novelty.methods import Combination
from sklaplace._methods.novelty.reference import Reference
from tests.saved.refit import PORTABLE, record, worst_difference

RECORDED = Path(__file__).with_name("refit_074f626.npz")


@pytest.fixture(autouse=True)
def released_alarms(monkeypatch):
    """Give the detector's "auto" the release's alarms: no broad ones, and no consensus."""
    combine, neighborhood = Combination.of, Reference.neighborhood

    def of(reference):
        new, logits = combine(reference), reference.features.logits
        several = logits is not None and logits.shape[1] > 2
        return Combination(
            new.low, new.high, new.inputs, new.hidden, new.logits if several else None
        )

    def narrow(self, points, *, local, broad=False):
        return neighborhood(self, points, local=local)

    monkeypatch.setattr(Combination, "of", of)
    monkeypatch.setattr(Reference, "neighborhood", narrow)


@pytest.mark.parametrize("name", PORTABLE)
def test_a_refitted_model_matches_the_release(name):
    with np.load(RECORDED) as recorded:
        size, where = worst_difference(
            record(replace(PORTABLE[name], as_released=True)), recorded[name]
        )
    assert size < 1e-5, where  # Other processors' instructions account for up to 3e-7.
