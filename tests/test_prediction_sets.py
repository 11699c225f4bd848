"""MAPIE on raw frames, and the manual's sets for a rare class."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sklaplace import LaplaceClassifier, RGPRClassifier, RGPRRegressor, TabularEncoder
from tests.support import make_data, make_net, quick_builtin
from tests.test_docs import code_of

classification = pytest.importorskip("mapie.classification")
regression = pytest.importorskip("mapie.regression")

X, CODES = make_data(n=219)
LABELS, TARGET = np.array(["ant", "bee", "cow"])[CODES], make_data("one_target", 219)[1]
DAYS = pd.to_timedelta(np.arange(219) % 50, "D")
RAW = pd.DataFrame(
    {
        "size": np.where(X[:, 1] > 1, np.nan, X[:, 0]),
        "kind": np.where(X[:, 1] < -1, None, np.where(X[:, 3] > 0, "u", "v")),
        "price": [f"${100 + 10 * x:.2f}" for x in X[:, 2]],
        "day": (pd.Timestamp("2024") + DAYS).where(X[:, 2] < 1),
        "instant": pd.Timestamp("2024", tz="UTC") + DAYS,
        "written": (pd.Timestamp("2024") + DAYS).strftime("%Y-%m-%d"),
        "wait": DAYS,
    }
)
TRAIN, CALIBRATE, NEW = slice(100), slice(100, 199), slice(199, None)


@pytest.mark.parametrize("builtin", [True, False])
def test_sets_from_a_frame_with_no_warning(builtin):
    frame = RAW if builtin else pd.DataFrame(X, columns=list("abcd"))
    model = RGPRClassifier(quick_builtin(True) if builtin else make_net())
    model.fit(frame[TRAIN], LABELS[TRAIN])
    conformal = classification.SplitConformalClassifier(model, 0.9)
    labels, sets = conformal.conformalize(frame[CALIBRATE], LABELS[CALIBRATE]).predict_set(
        frame[NEW]
    )
    tenth_lowest = np.sort(model.predict_proba(frame[CALIBRATE])[range(99), CODES[CALIBRATE]])[9]
    assert_array_equal(sets[..., 0], model.predict_proba(frame[NEW]) >= tenth_lowest)
    assert_array_equal(labels, model.predict(frame[NEW]))


def test_intervals_from_a_frame_with_no_warning():
    model = RGPRRegressor(quick_builtin(False)).fit(RAW[TRAIN], TARGET[TRAIN])
    conformal = regression.SplitConformalRegressor(model, 0.9)
    conformal.conformalize(RAW[CALIBRATE], TARGET[CALIBRATE])
    radius = np.sort(abs(TARGET[CALIBRATE] - model.predict(RAW[CALIBRATE])))[89]
    expected = model.predict(RAW[NEW])[:, None] + [-radius, radius]
    assert_allclose(conformal.predict_interval(RAW[NEW])[1][..., 0], expected)


def test_only_mapies_row_of_zeros_is_excused():
    numbers = pd.DataFrame(X, columns=list("abcd"))
    encoder = TabularEncoder().fit(numbers)
    assert_allclose(encoder.transform(np.zeros((1, 4)))[0, :4], -X.mean(0) / X.std(0))
    for predict in (encoder.transform, LaplaceClassifier(make_net()).fit(numbers, CODES).predict):
        with pytest.warns(UserWarning, match="valid feature names"):
            predict(np.eye(1, 4))
    with pytest.raises(ValueError, match="held dates"):
        TabularEncoder().fit(RAW[["day"]]).transform(pd.DataFrame({"day": [0.0]}))


def test_the_manuals_sets_cover_the_rare_class():
    page = {}
    for block in code_of("classes.md"):
        if "TunedThreshold" not in block and "class_weight" not in block:
            exec(block, page)
    model, class_sets = page["model"], page["class_sets"]
    assert page["sets"][page["y_new"] == "fraud", 0].mean() < 0.3
    # A thousand frauds in each, which leaves an error of 0.013.
    (X_cal, y_cal), (X_new, y_new) = (page["make_claims"](20_000, seed) for seed in (2, 3))
    sets = class_sets(model, X_cal, y_cal, X_new)
    covered = [sets[y_new == label, j].mean() for j, label in enumerate(model.classes_)]
    assert_allclose(covered, 0.9, atol=0.035)

    for n_frauds in (8, 9):  # Nine is the fewest that can show 90%.
        rows = np.r_[
            np.flatnonzero(y_cal == "fraud")[:n_frauds], np.flatnonzero(y_cal != "fraud")[:99]
        ]
        sets = class_sets(model, X_cal.iloc[rows], y_cal[rows], X_new[:500])
        assert sets[:, 0].all() == (n_frauds == 8)
