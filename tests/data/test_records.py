"""A list of dicts is a table, read by name."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.feature_extraction import DictVectorizer
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

from sklaplace import (
    MAPRegressor,
    NoveltyDetector,
    RGPRClassifier,
    RGPRRegressor,
    datasets,
    scorers,
)
from sklaplace.diagnostics import calibration_report, drift_report
from sklaplace.model_selection import TailSplit
from sklaplace.plots import BandDisplay
from sklaplace.preprocessing import TabularEncoder
from tests.support import make_data, make_net, quick_builtin

rng = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "size": rng.uniform(1, 3, 80).round(4),
        "rooms": pd.array([None, *rng.integers(1, 5, 79)], "Int64"),
        "kind": [*rng.choice(["a", "b"], 79), None],
        "zip": pd.Categorical(rng.choice([10, 20, 30], 80)),
        "new": rng.random(80) < 0.5,
        "sold": pd.Timestamp("2020") + pd.to_timedelta(rng.integers(999, size=80), "D"),
    }
)
Y = FRAME["size"].to_numpy() * rng.lognormal(0, 0.2, 80)


def as_json(frame, shuffled=True):
    """Return the rows as a web request would bring them, each with its keys in another order."""
    rows, rng = (
        json.loads(frame.to_json(orient="records", date_format="iso")),
        np.random.default_rng(1),
    )
    return (
        [{str(k): row[k] for k in rng.permutation(list(row))} for row in rows] if shuffled else rows
    )


RECORDS = as_json(FRAME)


def small(classifier=False, **options):
    return quick_builtin(classifier).set_params(max_epochs=3, **options)


@pytest.fixture(scope="module")
def model():
    return RGPRRegressor(small()).fit(FRAME, Y)


@pytest.mark.parametrize("exposure", [None, "size"])
def test_every_prediction_is_that_for_the_frame(exposure, model):
    if exposure:
        model = RGPRRegressor(small(exposure=exposure)).fit(
            FRAME, Y.round(), X_val=RECORDS[:9], y_val=Y[:9].round()
        )
    for method in (
        model.predict,
        model.predict_interval,
        model.explain_uncertainty,
        model.net_.predict,
        lambda X: model.predict(X, return_cov=True)[1],
        lambda X: model.predict_distribution(X).cdf(2),
        lambda X: model.sample_latent(X, 2, random_state=0),
    ):
        assert_array_equal(method(RECORDS[-5:]), method(FRAME[-5:]))
    assert_allclose([model.predict([row])[0] for row in RECORDS], model.predict(FRAME))


def test_fitting_on_records_is_fitting_on_their_frame():
    rows, labels = as_json(FRAME, shuffled=False)[:1] + RECORDS[1:], Y > 2
    frame, weights = pd.DataFrame(rows), np.arange(80) % 3
    ours, theirs = (RGPRClassifier(small(True)).fit(X, labels, weights) for X in (rows, frame))
    assert ours.feature_names_in_.tolist() == list(FRAME)
    assert_array_equal(ours.predict_proba(frame), theirs.predict_proba(rows))
    regressor, cv = MAPRegressor(small()), TailSplit(["size"])
    assert_allclose(*(cross_val_score(regressor, X, Y, cv=cv) for X in (rows, frame)))


def test_the_detector_and_the_reports_take_them(model):
    rows = as_json(FRAME, shuffled=False)
    detector = NoveltyDetector().fit(rows[:60], X_val=RECORDS[60:])
    assert detector.feature_names_in_.tolist() == list(FRAME)
    assert_array_equal(detector.p_values(RECORDS), detector.p_values(pd.DataFrame(rows)))
    assert_array_equal(detector.explain(RECORDS), detector.explain(rows))
    assert str(drift_report(detector, RECORDS)) == str(drift_report(detector, rows))
    assert str(calibration_report(model, RECORDS, Y, "zip")) == str(
        calibration_report(model, FRAME, Y, "zip")
    )
    with pytest.raises(ValueError, match=r"Row 0 .* lacks the key 'new'"):
        detector.predict([{k: v for k, v in rows[0].items() if k != "new"}, rows[1]])


def test_outliers_and_bands_are_made_from_them(model):
    rows = as_json(FRAME, shuffled=False)
    for make in (datasets.permuted_columns, datasets.far_away):
        made = make(rows, random_state=0)
        assert_allclose(
            model.predict(made), model.predict(make(pd.DataFrame(rows), random_state=0))
        )
    ours, theirs = (
        BandDisplay.from_estimator(model, X, Y, column="size", row=3) for X in (RECORDS, FRAME)
    )
    assert_allclose(ours.line_.get_xydata(), theirs.line_.get_xydata())


def test_another_library_s_step_still_gets_dicts():
    rows = [{"size": size, **({"big": 1} if size > 2 else {})} for size in FRAME["size"]]
    model = make_pipeline(DictVectorizer(sparse=False), MAPRegressor(small())).fit(rows, Y)
    assert scorers.neg_nll(model, rows, Y) == scorers.neg_nll(model[1], model[0].transform(rows), Y)


def test_a_net_of_your_own_takes_numbers_by_name():
    X, y = make_data("one_target", 30)
    frame = pd.DataFrame(X.round(4)).add_prefix("x")
    model = MAPRegressor(make_net("one_target", max_epochs=1, module__n_outputs=1))
    rows = as_json(frame)
    model.fit(as_json(frame, shuffled=False), y)
    assert_allclose(model.predict(rows), model.predict(frame))
    with pytest.raises(ValueError, match="'x1' of X contains NaN"):
        model.predict([rows[0] | {"x1": None}])
    with pytest.raises(ValueError, match="'x1' of X is not numeric"):
        model.predict([rows[0] | {"x1": "high"}])


def test_a_wrong_key_is_named(model):
    row = RECORDS[1]
    misspelt = {key.replace("size", "Size"): value for key, value in row.items()}
    with pytest.raises(
        ValueError, match=r"Row 0 .* lacks the key 'size' and has the unknown key 'Size'"
    ):
        model.predict([misspelt])
    with pytest.raises(ValueError, match=r"Row 2 .* has the unknown keys 'id', 'x'"):
        model.predict_interval([row, row, row | {"id": 1, "x": 2}])
    with pytest.raises(ValueError, match=r"Row 1 .* lacks the key 'b'"):
        TabularEncoder().fit([{"a": 1, "b": 2}, {"a": 2}])
    with pytest.raises(TypeError, match="row 1 is a list"):
        model.predict([row, list(row.values())])
    with pytest.raises(TypeError, match=r"column 'kind'.*not 'list'"):
        model.predict([row | {"kind": ["a"]}])
    with pytest.raises(TypeError, match=r"\[record\]"):
        model.predict(row)
    with pytest.raises(ValueError, match="no names in fit"):
        TabularEncoder().fit([[1], [2]]).transform([{"a": 1}])


def test_values_are_read_as_json_gives_them():
    encoder = TabularEncoder(read_as={1: "category"}).fit(
        pd.DataFrame([[1.0, 2**63 + 1], [3.0, 2**63 + 3]])
    )
    rows = [{"0": 3, "1": 2**63 + 1}, {"1": -1, "0": None}]
    assert_array_equal(encoder.transform(rows), [[1, 1, 0, 0, 0], [0, 0, 0, 1, 1]])
