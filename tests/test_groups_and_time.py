"""``cv`` and ``groups`` govern all that an estimator holds out."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    PredefinedSplit,
    TimeSeriesSplit,
    cross_validate,
)
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import MinMaxScaler, RobustScaler, StandardScaler
from skorch.callbacks import Callback
from skorch.dataset import ValidSplit

import sklaplace as sl
from sklaplace._data.fit_data import FitData
from sklaplace.model_selection import ClusterSplit, TailSplit
from sklaplace.nets import TabularNetClassifier, TabularNetRegressor
from tests import test_every_estimator as every
from tests.support import frozen_net, make_data, make_net, quick_builtin


def subjects(n_subjects, seed, n_rows=8):
    """Three columns tell the subjects apart, and each subject has a level of its own."""
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.arange(n_subjects * n_rows) % n_subjects)
    traits = rng.normal(size=(n_subjects, 3))[groups] + 0.02 * rng.normal(size=(len(groups), 3))
    dose, level = rng.normal(size=len(groups)), rng.normal(size=n_subjects)[groups]
    return np.c_[traits, dose], dose + level + 0.2 * rng.normal(size=len(groups)), groups


X, Y, GROUPS = subjects(40, 0)
NEW, NEW_Y, _ = subjects(1000, 1, n_rows=1)
NEW_GROUPS = np.arange(40, 1040)
FEW = {"n_inducing": 48, "max_iter": 60}


def coverage(model, rows=NEW, y=NEW_Y):
    low, high = model.predict_interval(rows).T
    return np.mean((low <= y) & (y <= high))


def quick(kind=sl.LaplaceRegressor, **options):
    return kind(quick_builtin(False).set_params(max_epochs=5), **options)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "model",
    [
        sl.RGPRRegressor(),
        sl.RGPRRegressor(cv=GroupKFold(3), distribution="flexible"),
        sl.MAPRegressor(),
        sl.SWAGRegressor(n_iterates=5),
        sl.DeepEnsembleRegressor(n_estimators=2),
        sl.SVGPRegressor(**FEW),
        sl.DeepKernelRegressor(cv=3, **FEW),
        sl.ResidualGPRegressor(),
        sl.ResidualGPRegressor(ExtraTreesRegressor(20)),
    ],
    ids=str,
)
def test_intervals_hold_for_new_subjects(model):
    assert 0.8 < coverage(model.fit(X, Y, groups=GROUPS)) < 0.98


def test_few_subjects_get_students_t():
    tables = [subjects(6, seed, n_rows=12) for seed in range(2, 10)]
    models = [quick(sl.MAPRegressor).fit(rows, y, groups=groups) for rows, y, groups in tables]
    assert "normal" not in {model.distribution_ for model in models[:3]}
    assert 0.8 < np.mean([coverage(model) for model in models]) < 0.98


def test_a_bound_far_from_the_targets_keeps_students_t():
    groups, rng = np.arange(120) // 20, np.random.default_rng(2)
    rows = np.random.default_rng(0).normal(size=(120, 2))
    y = 100 + rows[:, 0] + rng.normal(size=6)[groups] + rng.normal(size=120)
    free, bounded = (
        sl.LaplaceRegressor(target_bounds=bounds).fit(rows, y, groups=groups)
        for bounds in (None, (0, None))
    )
    assert (bounded.distribution_, bounded.target_bounds_) == ("student", (0, None))
    np.testing.assert_allclose(bounded.predict_interval(rows), free.predict_interval(rows))


def test_they_do_not_without_groups():
    assert coverage(sl.MAPRegressor().fit(X, Y)) < 0.6


def test_a_classifier_is_no_surer_of_new_subjects_than_it_is_right():
    told, untold = (sl.RGPRClassifier().fit(X, Y > 0, groups=g) for g in (GROUPS, None))
    gaps = [m.predict_proba(NEW).max(1).mean() - m.score(NEW, NEW_Y > 0) for m in (told, untold)]
    assert abs(gaps[0]) < 0.07 < gaps[1]


def test_a_column_that_names_the_group_does_not_leak_through_its_encoding():
    def table(rows, groups):
        return pd.DataFrame({"dose": rows[:, 3], "name": [f"subject {g}" for g in groups]})

    rows, y, groups = subjects(150, 2, n_rows=4)
    model = sl.MAPRegressor().fit(table(rows, groups), y, groups=groups)
    assert "target encoding" not in model.readings_["name"]
    assert 0.85 < model.noise_[0] < 1.2


@pytest.mark.thorough
def test_later_dates_get_the_error_of_a_forecast():
    """Each ten days have a level of their own, which is easy to fill in and cannot be foreseen."""
    found = []
    for seed in range(3):
        rng, day = np.random.default_rng(seed), np.arange(360)
        rows = np.c_[day, rng.normal(size=360)]
        y = rows[:, 1] + rng.normal(size=36)[day // 10] + 0.1 * rng.normal(size=360)
        # The next days, under many of the levels that they might have.
        later = np.tile(rows[300:320], (50, 1))
        targets = later[:, 1] + rng.normal(0, np.hypot(1, 0.1), len(later))
        models = (
            sl.MAPRegressor(cv=cv).fit(rows[:300], y[:300]) for cv in (TimeSeriesSplit(), None)
        )
        found.append([coverage(model, later, targets) for model in models])
    told, untold = np.mean(found, axis=0)
    assert untold < 0.7 < 0.82 < told < 0.98


def test_the_final_model_trains_on_the_latest_rows_too():
    day = np.arange(300.0)[:, None]
    model = sl.MAPRegressor(cv=TimeSeriesSplit()).fit(
        day, 5.0 * (day[:, 0] >= 260) + X[:300, 3] / 10
    )
    before, after = model.net_.predict([[100], [285]]).ravel()
    assert after > before + 1  # No split trains on a row after the step.


def test_a_held_out_rows_variance_is_that_of_the_curvature_without_its_fold():
    model = quick(
        subset_of_weights="last_layer", noise="constant", distribution="normal", cv=GroupKFold(3)
    )
    context = model._fit(FitData.checked(model, X, Y, groups=GROUPS))
    found = model._model.posterior.held_out(context, model._model.likelihood)
    net = model.net_

    def design(encoded):
        features = net.module_.features(net.module_.last.weight.new_tensor(encoded)).detach()
        return np.c_[features.numpy(), np.ones(len(encoded))]

    A, noise = design(net.encoder_.transform(X)), (model.noise_ / net.target_scale_) ** 2
    wanted = np.empty(len(X))
    for train, test in GroupKFold(3).split(X, groups=GROUPS):
        precision = A[train].T @ A[train] / noise + model.prior_precision_ * np.eye(A.shape[1])
        wanted[test] = np.diag(A[test] @ np.linalg.solve(precision, A[test].T))
    assert_allclose(found.latent.variance[:, 0], wanted[found.examples.rows.index], rtol=0.04)


class Splits(Callback):
    def on_epoch_begin(self, net, dataset_train=None, dataset_valid=None, **kwargs):
        self.train, self.valid = dataset_train.indices, getattr(dataset_valid, "indices", None)


def splits_of(model):
    seen = dict(model.net_.callbacks_)["Splits"]
    return seen.train, seen.valid


@pytest.mark.parametrize("train_split", [None, ValidSplit(5)])
def test_a_users_net_trains_once_without_whole_groups(train_split, trainings):
    net = make_net("one_target", callbacks=[Splits()], train_split=train_split)
    model = sl.RGPRRegressor(net).fit(X, Y, np.arange(len(X)) % 2 + 1, groups=GROUPS)
    train, valid = splits_of(model)
    rest = np.setdiff1d(np.arange(len(X)), train)
    assert len(trainings) == 1
    assert len(rest) >= len(X) / 10
    assert not set(GROUPS[train]) & set(GROUPS[rest])
    assert valid is None if train_split is None else sorted(valid) == sorted(rest)
    assert type(model.net_.train_split) is type(train_split)


def test_a_users_net_is_tuned_on_the_latest_rows_as_on_X_val():
    model = sl.LaplaceRegressor(make_net("one_target"), noise="constant", distribution="normal")
    model.set_params(cv=TimeSeriesSplit(7), hessian_structure="full").fit(X, Y)
    frozen = clone(model).set_params(estimator=FrozenEstimator(model.net_), cv=None)
    frozen.fit(X[:280], Y[:280], X_val=X[280:], y_val=Y[280:])
    assert_allclose(model.predict(NEW, return_std=True), frozen.predict(NEW, return_std=True))


def test_with_X_val_a_users_net_need_hold_nothing_out():
    model, valid = sl.MAPRegressor(make_net("one_target")), {"X_val": NEW[:30], "y_val": NEW_Y[:30]}
    told = clone(model).fit(X, Y, groups=GROUPS, groups_val=NEW_GROUPS[:30], **valid)
    assert_array_equal(told.predict(NEW), model.fit(X, Y, **valid).predict(NEW))


@pytest.mark.thorough
@pytest.mark.parametrize("model", [sl.ResidualGPRegressor(Ridge()), quick()], ids=["gp", "net"])
def test_nothing_is_learnt_of_the_groups_in_X_val(model):
    found = []
    for seed in range(2, 5):
        X_val, y_val, groups_val = subjects(20, seed, n_rows=10)
        model.fit(X, Y, groups=GROUPS, X_val=X_val, y_val=y_val, groups_val=groups_val + 40)
        found.append(coverage(model))
    assert 0.84 < np.mean(found) < 0.98


def test_X_val_must_be_known_to_have_other_groups():
    model, valid = quick(memory="auto"), {"X_val": NEW[:60], "y_val": NEW_Y[:60], "groups": GROUPS}
    with pytest.warns(UserWarning, match="Pass those as groups_val"):
        model.fit(X, Y, **valid)
    for fitter in (model, sl.NoveltyDetector(model.estimator)):
        with pytest.warns(UserWarning, match="Group 39 is in both"):
            fitter.fit(X, Y, groups_val=np.arange(39, 99), **valid)
    with pytest.raises(ValueError, match="groups_val must have one label for each of the 60"):
        model.fit(X, Y, groups_val=GROUPS, **valid)


def test_a_users_net_leaves_out_about_a_fifth_and_keeps_every_class():
    groups, labels = np.r_[np.repeat(np.arange(7), 17), 7], np.r_[[2] * 17, np.arange(103) % 2]
    net = make_net("multiclass", callbacks=[Splits()], max_epochs=1)
    for seed in range(5):
        model = sl.MAPClassifier(net, random_state=seed).fit(X[:120], labels, groups=groups)
        train, _ = splits_of(model)
        assert len(train) == 102
        assert set(labels[train]) == {0, 1, 2}
    with pytest.warns(UserWarning, match="class 2 is not among them"):
        model.set_params(cv=TimeSeriesSplit()).fit(X[:120], labels[::-1])


@pytest.mark.parametrize("as_text", [False, True])
def test_rows_out_of_the_order_of_their_dates_are_noticed(as_text):
    dates = pd.date_range("2024-01-13", periods=120)
    table = pd.DataFrame({"day": dates.strftime("%d.%m.%Y") if as_text else dates, "x": X[:120, 3]})
    model = quick(sl.MAPRegressor, cv=TimeSeriesSplit()).fit(table, Y[:120])
    for rows in (table[::-1], table.sample(frac=1, random_state=0)):
        with pytest.warns(UserWarning, match="not in the order of column 'day'"):
            model.fit(rows, Y[:120])


@pytest.mark.parametrize("kind", [sl.LaplaceRegressor, sl.RGPRRegressor, sl.ResidualGPRegressor])
def test_a_frozen_net_needs_X_val(kind):
    rows, y, groups = X[:60], Y[:60], GROUPS[:60]
    model = kind(frozen_net("one_target", rows, y))
    with pytest.warns(UserWarning, match="groups cannot hold any of it out"):
        model.fit(rows, y, groups=groups)
    with pytest.raises(ValueError, match="later rows, as X_val"):
        model.set_params(cv=TimeSeriesSplit()).fit(rows, y)
    model.fit(rows, y, X_val=NEW[:200], y_val=NEW_Y[:200], groups_val=NEW_GROUPS[:200])
    assert 0.84 < coverage(model, NEW[200:], NEW_Y[200:]) < 0.96


@pytest.mark.parametrize("classes", [False, True])
@pytest.mark.parametrize("by_date", [False, True])
def test_a_built_in_net_that_is_frozen_keeps_what_its_splits_taught_it(by_date, classes):
    kind, y = (sl.LaplaceClassifier, Y > 0) if classes else (sl.LaplaceRegressor, Y)
    weights, order = np.arange(len(y)) != 3, np.random.default_rng(0).permutation(len(y))
    net = quick_builtin(classes).set_params(max_epochs=5)
    model = kind(net, hessian_structure="kron", cv=TimeSeriesSplit(3) if by_date else None)
    model.fit(X, y, weights, groups=None if by_date else GROUPS)
    again = kind(FrozenEstimator(pickle.loads(pickle.dumps(model.net_))), hessian_structure="kron")
    expected = every.answers(model, NEW[:20])
    assert_allclose(every.answers(again.fit(X, y, weights), NEW[:20]), expected, 1e-5)
    again.fit(X[order], y[order], weights[order], groups=GROUPS[order])
    assert_allclose(every.answers(again, NEW[:20]), expected, 0.1, 0.01)
    with pytest.warns(UserWarning, match="not the rows that it was fitted on"):
        again.fit(X[:100], y[:100])


@pytest.mark.parametrize("kind", [sl.LaplaceRegressor, sl.MAPRegressor, sl.LaplaceClassifier])
@pytest.mark.parametrize("by_date", [False, True])
def test_so_does_rgpr_over_a_frozen_base(by_date, kind):
    classes = kind is sl.LaplaceClassifier
    rgpr, y = (sl.RGPRClassifier, Y > 0) if classes else (sl.RGPRRegressor, Y)
    net, groups = quick_builtin(classes).set_params(max_epochs=5), None if by_date else GROUPS
    model = rgpr(kind(net, cv=TimeSeriesSplit(3) if by_date else None)).fit(X, y, groups=groups)
    again = rgpr(FrozenEstimator(model.estimator_)).fit(X, y, groups=groups)
    assert_allclose(every.answers(again, NEW[:20]), every.answers(model, NEW[:20]), 1e-5)
    assert_allclose(again.predict_total(NEW[:10]).high, model.predict_total(NEW[:10]).high, 1e-5)


def test_rgpr_cannot_hold_groups_out_of_any_other_frozen_base():
    base = FrozenEstimator(quick().fit(X, Y))
    with pytest.warns(UserWarning, match="groups cannot hold any of it out"):
        sl.RGPRRegressor(base).fit(X, Y, groups=GROUPS)


@pytest.mark.thorough
@every.every_case
def test_every_estimator_follows_groups_and_cv(name, builtin):
    groups, weights = np.arange(30) % 6, (np.arange(30) != 4) * 1.0
    splits = list(GroupKFold(3).split(every.X, groups=groups))

    def answers(cv, **options):
        model = every.fit(
            every.make(name, builtin).set_params(cv=cv), sample_weight=weights, **options
        )
        return every.answers(pickle.loads(pickle.dumps(model)))

    by_splitter = answers(GroupKFold(3), groups=groups)
    assert_array_equal(by_splitter, answers(splits, groups=groups))
    same = np.array_equal(by_splitter, answers(TimeSeriesSplit(3)))
    assert same == (name == "SVGPClassifier")  # It tunes nothing on held-out rows.


@pytest.mark.parametrize(
    "cv",
    [2, KFold(12), TailSplit(), ClusterSplit(), PredefinedSplit([-1] * 50 + [0] * 10)],
    ids=lambda cv: str(cv)[:9],
)
@pytest.mark.parametrize("task", ["multiclass", "targets"])
def test_any_splitter_will_do(cv, task):
    kind = sl.RGPRClassifier if task == "multiclass" else sl.RGPRRegressor
    model = kind(quick_builtin(task == "multiclass"), cv=cv).fit(*make_data(task))
    assert model.score(*make_data(task, 300, seed=1)) > (0.55 if task == "multiclass" else 0.3)


@pytest.mark.thorough
def test_copies_stay_together_under_a_splitter():
    rng = np.random.default_rng(0)
    rows, y, again = rng.normal(size=(80, 4)), rng.normal(size=80), rng.permutation(400) % 80
    model = sl.MAPRegressor(cv=KFold(shuffle=True, random_state=0)).fit(rows[again], y[again])
    assert 0.8 < model.noise_[0] < 1.3


def test_a_built_in_net_has_both_and_lends_its_cv():
    for kind, y in ((TabularNetRegressor, Y), (TabularNetClassifier, Y > 0)):
        rows = kind(max_epochs=2, cv=GroupKFold(4)).fit(X, y, groups=GROUPS)._out_of_fold.positions
        assert all(len(set(GROUPS[fold])) == 10 for fold in rows.reshape(4, -1))
    inner, outer = quick().set_params(estimator__cv=TimeSeriesSplit()), quick(cv=TimeSeriesSplit())
    assert inner.fit(X, Y).noise_ == outer.fit(X, Y).noise_


@pytest.mark.thorough
def test_groups_pass_through_pipelines_searches_and_cross_validation():
    pipeline = Pipeline([("scale", StandardScaler()), ("model", quick(cv=GroupKFold(3)))])
    train, _ = next(GroupKFold(2).split(X, groups=GROUPS))
    whole, part = (
        quick(cv=GroupKFold(3))
        .fit(StandardScaler().fit_transform(X[rows]), Y[rows], groups=GROUPS[rows])
        .noise_
        for rows in (slice(None), train)
    )
    search = GridSearchCV(
        pipeline, {"model__noise": ["auto"]}, cv=GroupKFold(2), error_score="raise"
    )
    options = {"cv": GroupKFold(2), "return_estimator": True}

    assert search.fit(X, Y, groups=GROUPS, model__groups=GROUPS).best_estimator_[-1].noise_ == whole
    found = cross_validate(
        pipeline, X, Y, groups=GROUPS, params={"model__groups": GROUPS}, **options
    )
    assert found["estimator"][0][-1].noise_ == part
    with config_context(enable_metadata_routing=True):
        assert search.fit(X, Y, groups=GROUPS).best_estimator_[-1].noise_ == whole
        found = cross_validate(pipeline, X, Y, params={"groups": GROUPS}, **options)
        assert found["estimator"][0][-1].noise_ == part


@pytest.mark.thorough
@pytest.mark.parametrize("builtin", [True, False])
def test_the_cache_tells_groups_and_splitters_apart(builtin, tmp_path):
    model = quick() if builtin else sl.LaplaceRegressor(make_net("one_target", max_epochs=2))
    cases = [
        (None, None),
        (None, GROUPS),
        (None, GROUPS // 2),
        (3, GROUPS),
        (TimeSeriesSplit(), None),
    ]
    cached, fresh = (
        [model.set_params(cv=cv, memory=memory).fit(X, Y, groups=g).noise_[0] for cv, g in cases]
        for memory in (tmp_path, None)
    )
    assert cached == fresh
    assert len(set(cached)) == len(cases)


@pytest.mark.parametrize("scaler", [StandardScaler(), MinMaxScaler(), RobustScaler()], ids=str)
@pytest.mark.parametrize(
    "model", [quick(), sl.NoveltyDetector(task="regression")], ids=["laplace", "detector"]
)
def test_validation_rows_that_went_round_the_pipeline_are_noticed(scaler, model):
    (rows, y), (X_val, y_val) = make_data("one_target"), make_data("one_target", 40, seed=1)
    steps, valid = [("scale", scaler), ("model", model)], {"X_val": X_val + 1.5, "y_val": y_val}
    with config_context(enable_metadata_routing=True):
        with pytest.warns(UserWarning, match="transform_input"):
            Pipeline(steps).fit(rows + 1.5, y, **valid)
        Pipeline(steps, transform_input=["X_val"]).fit(rows + 1.5, y, **valid)


def test_that_check_reads_past_text_and_lets_time_move_on():
    table = pd.DataFrame({"day": np.arange(320.0), "dose": X[:, 3] + 1.5, "shop": ["a", "b"] * 160})
    scaler = make_column_transformer((StandardScaler(), ["day", "dose"]), remainder="passthrough")
    scaler.set_params(verbose_feature_names_out=False).set_output(transform="pandas")
    steps, valid = [("scale", scaler), ("model", quick())], {"X_val": table[250:], "y_val": Y[250:]}
    with config_context(enable_metadata_routing=True):
        with pytest.warns(UserWarning, match="transform_input"):
            Pipeline(steps).fit(table[:250], Y[:250], **valid)
        Pipeline(steps, transform_input=["X_val"]).fit(table[:250], Y[:250], **valid)


def false_alarms(detector, rows=NEW):
    return np.mean(detector.predict(rows) == -1)


def test_the_detector_keeps_its_rate_on_new_subjects():
    tables = [subjects(40, seed) for seed in range(2, 8)]
    told = [sl.NoveltyDetector().fit(rows, groups=groups) for rows, _, groups in tables]
    assert 0.03 < np.mean([false_alarms(detector) for detector in told]) < 0.08
    assert told[0].n_reference_rows_ == told[0].n_calibration_rows_ == 320
    assert false_alarms(sl.NoveltyDetector().fit(X)) > 2 * 0.05  # Untold, it misses its rate.


@pytest.mark.thorough
def test_the_detector_hands_both_to_its_model():
    net = quick_builtin(False).set_params(max_epochs=5)
    for estimator in (net, Pipeline([("model", sl.RGPRRegressor(net))])):
        detector = sl.NoveltyDetector(estimator, cv=GroupKFold(3)).fit(X, Y, groups=GROUPS)
        alone = sl.RGPRRegressor(net, cv=GroupKFold(3)).fit(X, Y, groups=GROUPS)
        assert sl.unwrap(detector.estimator_, X)[0].noise_ == alone.noise_
        assert false_alarms(detector) < 0.15


def test_the_detector_finds_a_splitter_deep_in_its_model():
    net = quick_builtin(False).set_params(cv=TimeSeriesSplit(3))
    detector = sl.NoveltyDetector(sl.RGPRRegressor(sl.LaplaceRegressor(net))).fit(X, Y)
    assert detector.n_calibration_rows_ == 160  # The last two folds.


@pytest.mark.filterwarnings("ignore:The threshold rests")
def test_the_detector_does_with_a_group_a_fold_and_a_class_in_one_group():
    detector = sl.NoveltyDetector(quick_builtin(True), cv=GroupKFold(4))
    assert detector.fit(X, GROUPS % 4 == 0, groups=GROUPS % 4).n_calibration_rows_ == 240


def test_the_detector_keeps_its_rate_on_the_next_days():
    rows = np.c_[np.arange(720) / 7, np.random.default_rng(0).normal(size=(720, 2))]
    told, untold = (
        sl.NoveltyDetector(cv=cv).fit(rows[:600])
        for cv in (TimeSeriesSplit(test_size=120, n_splits=3), None)
    )
    assert false_alarms(told, rows[600:]) < 0.1 < false_alarms(untold, rows[600:])
    assert false_alarms(told, rows[600:] + np.array([0, 30, 0])) == 1


def test_the_detector_trains_a_users_net_once_and_warns_of_few_groups(trainings):
    with pytest.warns(UserWarning, match="only 4 groups"):
        detector = sl.NoveltyDetector(make_net("one_target")).fit(X, Y, groups=GROUPS // 2)
    assert (trainings, detector.n_calibration_rows_) == ([256], 64)
