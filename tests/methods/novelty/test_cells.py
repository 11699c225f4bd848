"""Cells that the row's other cells do not predict, and constants that change."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from sklaplace import NoveltyDetector
from sklaplace._methods.novelty import cells
from sklaplace._methods.novelty.inputs import PlainScale
from tests.support import quick_builtin


def twins(n, seed, pairs=6, curve=np.positive, noise=0.05, gaps=0.0):
    """Column j and column ``pairs + j`` measure the same thing."""
    rng = np.random.default_rng(seed)
    truth = rng.normal(size=(n, pairs))
    rows = np.c_[truth, curve(truth)] + noise * rng.normal(size=(n, 2 * pairs))
    return np.where(rng.random(rows.shape) < gaps, np.nan, rows)


def loosened(rows, column):
    rows = rows.copy()
    rows[:, column] = np.roll(rows[:, column], 1)
    return rows


def flagged(detector, rows):
    return np.mean(detector.predict(rows) < 0)


def fit_cells(rows):
    n, width = rows.shape
    masks = np.zeros(rows.shape, bool), np.zeros(n, bool)
    return cells.fit_cells(rows, *masks, np.arange(width), np.ones(width, bool))


class TestRegressions:
    def test_errors_are_those_of_leaving_each_row_out(self):
        rows = np.c_[twins(60, 0, pairs=1, noise=0.2), np.random.default_rng(1).normal(size=60)]
        fitted, errors = fit_cells(rows)
        assert fitted.targets.tolist() == [0, 1]
        taken = fitted.places[0, fitted.places[1] == 0]
        assert set(fitted.terms.coordinates[taken]) == {1}
        x, y = fitted.terms(rows, np.isnan(rows))[:, taken], rows[:, 0]
        left_out = y - cross_val_predict(LinearRegression(), x, y, cv=LeaveOneOut())
        squares = (y - y.mean()) ** 2
        deviation = np.sqrt(np.mean(left_out**2) + squares @ squares / squares.sum() / 60)
        np.testing.assert_allclose(errors[:, 0], left_out / deviation, atol=1e-5)
        expected = (y - LinearRegression().fit(x, y).predict(x)) / deviation
        np.testing.assert_allclose(fitted(rows, np.isnan(rows))[:, 0], expected, atol=1e-5)

    def test_unrelated_columns_are_seldom_predicted(self):
        assert len(fit_cells(np.random.default_rng(0).normal(size=(100, 200)))[0].targets) < 10

    def test_the_terms_on_offer_are_bounded(self, monkeypatch):
        monkeypatch.setattr(cells, "_MOST_OFFERED", 8)
        assert fit_cells(twins(200, 0))[0].targets.tolist() == [0, 1, 6, 7]


class TestLooseCells:
    @pytest.mark.parametrize(
        "kind", [{}, {"pairs": 50}, {"curve": np.tanh, "noise": 0.03}, {"gaps": 0.1}], ids=str
    )
    def test_a_loose_twin_is_flagged_and_named(self, kind):
        detector, new = NoveltyDetector().fit(twins(1000, 0, **kind)), twins(1000, 1, **kind)
        pair = [0, new.shape[1] // 2]
        loose = loosened(new, pair[1])
        loose = loose[~np.isnan(loose[:, pair]).any(1)]
        assert flagged(detector, loose) > 0.8
        assert flagged(detector, new) < 0.09
        first = detector.explain(loose[detector.predict(loose) < 0]).argmax(1)
        assert np.isin(first, pair).mean() > 0.9  # Some of the others are false alarms.

    def test_over_a_model(self):
        rows = twins(1000, 0)
        detector = NoveltyDetector(quick_builtin(False)).fit(rows, rows[:, 1] + rows[:, 2])
        assert flagged(detector, loosened(twins(1000, 1), 0)) > 0.8

    def test_a_total_that_does_not_add_up(self):
        parts = np.random.default_rng(0).normal(size=(1500, 20))
        rows = np.c_[parts, parts.sum(1)]
        assert flagged(NoveltyDetector().fit(rows[:1000]), loosened(rows[1000:], 20)) > 0.8

    def test_a_town_in_the_wrong_region(self):
        rng = np.random.default_rng(0)
        town = rng.integers(12, size=1200)
        frame = pd.DataFrame(rng.normal(size=(1200, 15))).add_prefix("x")
        frame["town"], frame["region"] = (
            np.array([*"abcdefghijkl"])[town],
            np.array([*"NSW"])[town % 3],
        )
        detector = NoveltyDetector().fit(frame[:1000])
        wrong = frame[1000:].assign(region=np.array([*"SWN"])[town[1000:] % 3])
        assert flagged(detector, wrong) == 1
        assert set(frame.columns[detector.explain(wrong).argmax(1)]) <= {"town", "region"}

    def test_a_familiar_gap_does_not_loosen_its_twin(self):
        detector, new = NoveltyDetector().fit(twins(1000, 0, gaps=0.1)), twins(4000, 1, gaps=0.1)
        assert flagged(detector, new[np.isnan(new[:, 0])]) < 0.15

    @pytest.mark.parametrize("value", [np.nan, 8.0, 800.0])
    def test_a_faulty_cell_is_blamed_and_not_its_twin(self, value):
        detector, rows = (
            NoveltyDetector().fit(twins(500, 0, curve=np.abs)),
            twins(100, 1, curve=np.abs),
        )
        rows[:, 0] = value
        assert (detector.explain(rows).argmax(1) == 0).all()

    def test_a_rows_score_ignores_the_others(self):
        detector, rows = NoveltyDetector().fit(twins(300, 0, gaps=0.1)), twins(20, 1, gaps=0.1)
        alone = [detector.score_samples(row[None])[0] for row in rows]
        np.testing.assert_allclose(alone, detector.score_samples(np.r_[rows, 1e40 * rows])[:20])


class TestConstants:
    @pytest.mark.thorough
    @pytest.mark.parametrize("with_model", [False, True])
    @pytest.mark.parametrize(("usual", "new"), [(230, 200), (230, 230.1), (0, 0.01), (2020, 2021)])
    def test_a_change_is_flagged_and_named(self, usual, new, with_model):
        rows = np.c_[np.random.default_rng(0).normal(size=(500, 20)), np.full(500, usual)]
        detector = NoveltyDetector(quick_builtin(False) if with_model else None)
        detector.fit(rows[:400], rows[:400, 0] if with_model else None)
        rows[400:, -1] = new
        assert flagged(detector, rows[400:]) == 1
        assert (detector.explain(rows[400:]).argmax(1) == 20).all()

    def test_rounding_is_no_change(self):
        rows = np.random.default_rng(0).normal(size=(500, 3))
        rows[:, 2] = (rows[:, 1] + 0.1) - rows[:, 1]
        detector = NoveltyDetector().fit(rows[:400])
        single = detector.score_samples(rows[400:].astype(np.float32))
        np.testing.assert_allclose(single, detector.score_samples(rows[400:]), atol=1e-4)

    def test_a_first_value_in_a_sparse_column_hides_no_fault(self):
        rng = np.random.default_rng(0)
        rows = np.c_[rng.normal(size=(700, 5)), rng.random((700, 300)) < 0.002]
        detector = NoveltyDetector().fit(rows[:400])
        rows[400:, 0] = 7
        assert flagged(detector, rows[400:]) > 0.95


def test_the_plain_scale_undoes_the_compression():
    rows = np.random.default_rng(0).lognormal(sigma=2, size=(400, 1))
    detector = NoveltyDetector().fit(rows)
    assert "compressed" in detector.readings_[0]
    reader, new = detector._model.scorer.reader, np.r_[rows, [[-1e3], [1e7]]]
    points = next(reader(new))[1].inputs.numpy()
    plain = PlainScale.of(reader.space, points[:400])(points)[:, 0]
    np.testing.assert_allclose(plain - plain[0], (new - new[0])[:, 0] / rows.std(), atol=1e-8)
