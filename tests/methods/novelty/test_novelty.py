import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import config_context
from sklearn.base import BaseEstimator, is_classifier
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch import nn

from sklaplace import (
    DeepEnsembleClassifier,
    DeepEnsembleRegressor,
    DeepKernelClassifier,
    DeepKernelRegressor,
    DUQClassifier,
    ICLAClassifier,
    LaplaceClassifier,
    LaplaceRegressor,
    MAPClassifier,
    MAPRegressor,
    NoveltyDetector,
    ResidualGPRegressor,
    RGPRClassifier,
    SVGPClassifier,
    SWAGClassifier,
    SWAGRegressor,
    TabularEncoder,
    scorers,
    unwrap,
)
from sklaplace._methods.novelty import conformal, scorer
from sklaplace._methods.novelty.models import guess_task
from sklaplace.nets import TabularNetClassifier
from tests.support import MLP, everything, frozen_net, make_data, make_net, quick_builtin

METHODS = ["auto", "knn", "mahalanobis", "neco", "model"]
X, Y = make_data(n=200)
X_VAL, X_NEW = make_data(n=99, seed=1)[0], make_data(n=150, seed=2)[0]
FAULTY = X_NEW + np.eye(4)[np.arange(150) % 4] * 9
SCALED = make_pipeline(StandardScaler(), ICLAClassifier(make_net()))
STOCHASTIC = "Repeating a row changes which rows train and which calibrate; weighting it does not."
OTHERS = {
    "map classifier": (MAPClassifier, "multiclass"),
    "map regressor": (MAPRegressor, "one_target"),
    "swag classifier": (partial(SWAGClassifier, n_iterates=3, steps_per_iterate=2), "multiclass"),
    "swag regressor": (partial(SWAGRegressor, n_iterates=3, steps_per_iterate=2), "one_target"),
    "ensemble classifier": (partial(DeepEnsembleClassifier, n_estimators=2), "multiclass"),
    "ensemble regressor": (partial(DeepEnsembleRegressor, n_estimators=2), "one_target"),
    "duq": (DUQClassifier, "multiclass"),
    "ensemble of duqs": (
        lambda net: DeepEnsembleClassifier(DUQClassifier(net), n_estimators=2),
        "multiclass",
    ),
    "deep kernel classifier": (
        partial(DeepKernelClassifier, n_inducing=8, max_iter=5),
        "multiclass",
    ),
    "deep kernel regressor": (partial(DeepKernelRegressor, n_inducing=8, max_iter=5), "one_target"),
}


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.body = nn.Embedding(2, 1, dtype=torch.float64), MLP()

    def forward(self, code, rest):
        return self.body(torch.cat([self.table(code), rest], 1))


class FirstTwo(BaseEstimator):
    def fit(self, X, y):
        return self

    def transform(self, X):
        return (X["x"] if isinstance(X, dict) else X)[:, :2]


class Joined(Named):
    def forward(self, x):
        return super().forward(x[:, 0].long(), x[:, 1:])


@pytest.fixture(scope="module")
def model():
    return LaplaceClassifier(frozen_net("multiclass", X, Y)).fit(X, Y)


def over(model, rows=X, y=Y, sample_weight=None, **settings):
    detector = NoveltyDetector(FrozenEstimator(model), **settings)
    return detector.fit(rows, y, sample_weight, X_val=X_VAL)


def auroc(detector, inliers, outliers):
    scores = np.r_[detector.score_samples(inliers), detector.score_samples(outliers)]
    return roc_auc_score(np.arange(len(scores)) < len(inliers), scores)


def people(n, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.integers(20, 70, n),
            "town": rng.choice(["Ayr", "Ely", "Rye"], n),
            "income": rng.normal(4e4, 5e3, n),
            "rent": np.where(rng.random(n) < 0.2, np.nan, rng.normal(900, 100, n)),
            "owner": rng.random(n) < 0.5,
        },
        index=rng.permutation(n),
    )
    return frame, pd.Series(np.where(frame["age"] > 45, "yes", "no"), frame.index)


@pytest.fixture(scope="module")
def on_people():
    return NoveltyDetector(quick_builtin(True)).fit(*people(300, 0))


# Most of the checks' tables are too small for the rate, which is rightly warned of.
@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:false_alarm_rate=0.05 needs")
@parametrize_with_checks(
    [NoveltyDetector()],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": STOCHASTIC,
        "check_sample_weight_equivalence_on_sparse_data": STOCHASTIC,
    },
)
def test_sklearn_checks(estimator, check):
    check(estimator)


class TestAgainstReferences:
    @pytest.fixture
    def hidden(self, model):
        module = model.net_.module_
        with torch.no_grad():
            return [
                module.second(module.first(torch.tensor(rows)).tanh()).tanh().numpy()
                for rows in (X, X_NEW)
            ]

    def test_knn(self, model, hidden):
        expected = -NearestNeighbors().fit(hidden[0]).kneighbors(hidden[1])[0][:, -1]
        detector = over(model, method="knn")
        assert detector.layer_ == "act2"
        np.testing.assert_allclose(detector.score_samples(X_NEW), expected)

    def test_mahalanobis(self, model, hidden):
        means = np.array([hidden[0][k == Y].mean(0) for k in range(3)])
        shared = np.cov((hidden[0] - means[Y]).T, bias=True)
        shared += 1e-3 * shared.diagonal().mean() * np.eye(5)
        expected = -cdist(hidden[1], means, "mahalanobis", VI=np.linalg.inv(shared)).min(1)
        np.testing.assert_allclose(over(model, method="mahalanobis").score_samples(X_NEW), expected)

    def test_neco(self, model, hidden):
        pca = PCA(0.9, svd_solver="full").fit(hidden[0])
        along, whole = pca.transform(hidden[1]), hidden[1] - pca.mean_
        expected = np.linalg.norm(along, axis=1) / np.linalg.norm(whole, axis=1)
        np.testing.assert_allclose(over(model, method="neco").score_samples(X_NEW), expected)

    def test_neco_leaves_an_axis_out_where_all_are_needed(self):
        scaler = StandardScaler().fit(X)
        new = scaler.transform(X_NEW)
        along = PCA(3).fit(scaler.transform(X)).transform(new)
        found = NoveltyDetector(method="neco").fit(X, X_val=X_VAL).score_samples(X_NEW)
        np.testing.assert_allclose(
            found, np.linalg.norm(along, axis=1) / np.linalg.norm(new, axis=1)
        )

    def test_model(self, model):
        found = over(model, method="model").score_samples(X_NEW)
        np.testing.assert_array_equal(found, model.score_samples(X_NEW))

    def test_knn_and_explain_on_the_input_alone(self):
        scaler = StandardScaler().fit(X)
        old, new = scaler.transform(X), scaler.transform(X_NEW)
        distances, positions = NearestNeighbors().fit(old).kneighbors(new)
        detector = NoveltyDetector(method="knn").fit(X, X_val=X_VAL)
        assert (detector.estimator_, detector.layer_) == (None, None)
        np.testing.assert_allclose(detector.score_samples(X_NEW), -distances[:, -1])
        squares = ((old[positions[:, :3]] - new[:, None]) ** 2).sum(1)
        np.testing.assert_allclose(detector.explain(X_NEW), squares / squares.sum(1)[:, None])

    def test_the_builtin_networks_first_members(self):
        detector = NoveltyDetector(quick_builtin(True).set_params(n_members=4, width=48))
        detector.set_params(method="knn").fit(X, Y, X_val=X_VAL)
        net = detector.estimator_.net_
        with torch.no_grad():
            old, new = (
                net.module_.features(torch.tensor(net.encoder_.transform(rows)))[:, :96]
                for rows in (X, X_NEW)
            )
        expected = -np.sort(cdist(new, old))[:, 4]
        np.testing.assert_allclose(detector.score_samples(X_NEW), expected, rtol=1e-4)


class TestConformal:
    @pytest.mark.parametrize("method", METHODS)
    @pytest.mark.parametrize(("rate", "reached"), [(0.05, 0.05), (0.127, 0.12), (0.999, 0.99)])
    def test_p_values_count_calibration_rows(self, model, method, rate, reached):
        detector = over(model, method=method, false_alarm_rate=rate)
        rows = np.r_[X_NEW, FAULTY, X_VAL]
        scores, p = detector.score_samples(rows), detector.p_values(rows)
        exact, with_near_ties = (
            (1 + (scores[-99:] <= scores[:, None] + margin).sum(1)) / 100 for margin in (0, 5e-5)
        )
        assert ((exact <= p) & (p <= with_near_ties)).all()
        assert detector.false_alarm_rate_ == pytest.approx(reached)
        np.testing.assert_array_equal(detector.predict(rows) == -1, p <= rate)
        np.testing.assert_array_equal(detector.decision_function(rows), scores - detector.offset_)

    @pytest.mark.thorough
    @pytest.mark.parametrize("kind", ["plain", "sorted and weighted", "rounded"])
    def test_the_rate_holds_on_average(self, kind):
        rng, rates = np.random.default_rng(0), []
        for seed in range(120):
            rows = rng.standard_t(3, size=(400, 3))
            old, new = np.split(rows.round() if kind == "rounded" else rows, [100])
            weights = None
            if kind == "sorted and weighted":
                old = old[np.abs(old).max(1).argsort()]
                weights = np.geomspace(4, 0.01, 100)
            detector = NoveltyDetector(false_alarm_rate=0.2, random_state=seed)
            rates.append(np.mean(detector.fit(old, sample_weight=weights).predict(new) < 0))
        assert np.mean(rates) == pytest.approx(0.2, abs=0.025)  # Three standard errors.

    @pytest.mark.parametrize(
        ("estimator", "task", "method"),
        [
            *((None, None, method) for method in METHODS[:4]),
            (quick_builtin(True), "multiclass", "auto"),
            (quick_builtin(False), "one_target", "model"),
            (SCALED, "multiclass", "auto"),
        ],
    )
    def test_calibration_rows_move_nothing_but_the_threshold(self, estimator, task, method):
        held_back = conformal.split(np.arange(100), np.arange(100), None, np.random.default_rng(0))[
            1
        ]
        rows, y = make_data(task or "multiclass", n=100)
        other_rows, other_y = rows.copy(), y.copy()
        other_rows[held_back], other_y[held_back] = 5 * X_NEW[:19], y[:19]
        first, second = (
            NoveltyDetector(estimator, method=method, memory=None).fit(a, b if task else None)
            for a, b in ((rows, y), (other_rows, other_y))
        )
        np.testing.assert_array_equal(first.score_samples(X_NEW), second.score_samples(X_NEW))
        np.testing.assert_array_equal(first.explain(X_NEW), second.explain(X_NEW))
        assert first.offset_ != second.offset_

    def test_copies_and_weights_leave_the_threshold_as_it_was(self):
        plain = NoveltyDetector().fit(X)
        for other in (
            NoveltyDetector().fit(np.r_[X, X]),
            NoveltyDetector().fit(X, sample_weight=np.full(200, 2)),
        ):
            assert other.offset_ == pytest.approx(plain.offset_)
            assert other.n_calibration_rows_ == plain.n_calibration_rows_

    @pytest.mark.parametrize("method", ["auto", "knn"])
    def test_a_common_row_is_ordinary_however_far_from_the_others(self, method):
        rows = make_data(n=500)[0]
        rows[::4] = -30
        detector = NoveltyDetector(method=method).fit(rows)
        assert detector.p_values(rows[:1])[0] > 0.5
        assert np.mean(detector.predict(-FAULTY / 2) < 0) > 0.2
        assert np.mean(detector.predict(-FAULTY) < 0) > 0.9

    def test_ties_raise_no_alarm(self):
        rows = np.random.default_rng(0).integers(2, size=(400, 2))
        assert (NoveltyDetector().fit_predict(rows) == 1).all()

    def test_calibration_rows_neither_train_nor_are_stored(self, trainings, one_search):
        detector = NoveltyDetector(make_net(), method="knn").fit(X, Y)
        assert (detector.n_calibration_rows_, detector.n_reference_rows_) == (39, 161)
        detector.set_params(method="auto", false_alarm_rate=0.2).fit(X, Y)
        assert trainings == [161]

    def test_every_class_trains(self):
        labels = np.r_[Y[:-12], 3 + np.arange(12)]
        net = make_net(module__n_outputs=15, max_epochs=1)
        with pytest.warns(UserWarning, match=r"2 class\(es\) are so rare.*can add 0.05 "):
            detector = NoveltyDetector(ICLAClassifier(net)).fit(X, labels)
        np.testing.assert_array_equal(detector.estimator_.classes_, np.arange(15))

    def test_too_few_rows(self):
        with pytest.warns(
            UserWarning, match=r"needs 99 .* are 39.*rate 0.025.*least 451 distinct rows"
        ):
            detector = NoveltyDetector(false_alarm_rate=0.01).fit(X)
        assert detector.false_alarm_rate_ == 0.025
        assert (detector.predict(FAULTY) == -1).all()
        assert detector.fit(make_data(n=451)[0]).false_alarm_rate_ == 0.01

    def test_a_frozen_model_needs_rows_it_never_saw(self, model):
        for frozen in (FrozenEstimator(model), model.estimator, model):
            with pytest.raises(ValueError, match="Pass X_val"):
                NoveltyDetector(frozen).fit(X, Y)
        with pytest.warns(UserWarning, match="100% of the rows of X_val are also in X"):
            NoveltyDetector(FrozenEstimator(model)).fit(X, Y, X_val=X[:50])
        with pytest.warns(UserWarning, match="far different scale"):
            NoveltyDetector().fit(X, X_val=100 * X_VAL)

    @pytest.mark.parametrize("method", ["auto", "model"])
    @pytest.mark.parametrize("estimator", [make_net(), SCALED, GridSearchCV(SCALED, {}, cv=2)])
    def test_refitting_the_model_leaves_the_scores(self, estimator, method):
        detector = NoveltyDetector(estimator, method=method).fit(X, Y)
        before = detector.score_samples(X_NEW)
        detector.estimator_.fit(X_NEW[:60], Y[:60])
        np.testing.assert_array_equal(detector.score_samples(X_NEW), before)


class TestModels:
    @pytest.mark.parametrize(
        ("estimator", "task"),
        [
            (LaplaceClassifier(make_net("one_logit")), "binary"),
            (RGPRClassifier(ICLAClassifier(make_net())), "multiclass"),
            (LaplaceRegressor(make_net("targets")), "targets"),
            (quick_builtin(False), "one_target"),
            (SCALED, "multiclass"),
        ],
    )
    def test_faults_are_found_over_any_model(self, estimator, task):
        rows, y = make_data(task, n=200)
        detector = NoveltyDetector(estimator).fit(rows, y, sample_weight=1 + np.arange(200) % 2)
        assert detector.layer_ is not None
        assert auroc(detector, X_NEW, FAULTY) > 0.99
        assert detector.estimator_.score(rows, y) > 0.4

    @pytest.mark.parametrize("builtin", [False, True])
    @pytest.mark.parametrize("name", OTHERS)
    def test_every_other_method_lends_its_network(self, name, builtin):
        make, task = OTHERS[name]
        rows, y = make_data(task, n=100)
        net = quick_builtin(task == "multiclass") if builtin else make_net(task)
        if builtin and "duq" in name:
            net = TabularNetClassifier(max_epochs=20, width=8)
        detector = NoveltyDetector(make(net)).fit(rows, y)
        assert detector.layer_ is not None
        assert auroc(detector, X_NEW, FAULTY) > 0.99
        assert np.mean(detector.predict(X_NEW) < 0) < 0.25
        scores = detector.score_samples(X_NEW)
        np.testing.assert_allclose(detector.score_samples(X_NEW[7:8]), scores[7], atol=1e-5)
        np.testing.assert_array_equal(
            pickle.loads(pickle.dumps(detector)).score_samples(X_NEW), scores
        )
        if name != "map regressor":  # Whose score is constant.
            fitted = detector.estimator_
            frozen = over(fitted, rows, y, method="model")
            np.testing.assert_array_equal(frozen.score_samples(X_NEW), fitted.score_samples(X_NEW))

    def test_duqs_hidden_layer_is_its_features(self):
        detector = NoveltyDetector(DUQClassifier(make_net()), method="knn").fit(X, Y, X_val=X_VAL)
        with torch.no_grad():
            features = detector.estimator_.net_.module_.features
            old, new = (features(torch.tensor(rows)) for rows in (X, X_NEW))
        np.testing.assert_allclose(detector.score_samples(X_NEW), -np.sort(cdist(new, old))[:, 4])

    def test_the_network_finds_a_class_that_the_input_hides(self):
        rng = np.random.default_rng(0)
        labels = np.arange(1200) % 5
        rows = rng.normal(size=(1200, 30))
        # On a cube's corners, so that no sum of two columns' effects predicts the third.
        corners = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1], [-1, -1, -1]])
        rows[:, :3] = 0.3 * rows[:, :3] + 3 * corners[labels]
        known, y, unseen = rows[labels < 4], labels[labels < 4], rows[labels == 4]
        detector = NoveltyDetector(ICLAClassifier(quick_builtin(True))).fit(known[:600], y[:600])
        assert auroc(detector, known[600:], unseen) > 0.95
        assert auroc(NoveltyDetector().fit(known[:600]), known[600:], unseen) < 0.7

    @pytest.mark.parametrize("method", ["auto", "knn", "mahalanobis"])
    def test_no_hidden_layer(self, method):
        net = make_net(module=lambda: nn.Linear(4, 3, dtype=torch.float64))
        detector = NoveltyDetector(LaplaceClassifier(net), method=method).fit(X, Y)
        assert detector.layer_ is None
        assert auroc(detector, X_NEW, FAULTY) > 0.99

    @pytest.mark.parametrize(
        ("estimator", "task"),
        [
            (SVGPClassifier(n_inducing=10), "multiclass"),
            (ResidualGPRegressor(Ridge()), "one_target"),
        ],
    )
    def test_no_network(self, estimator, task):
        detector = NoveltyDetector(estimator).fit(*make_data(task))
        assert detector.layer_ is None
        assert auroc(detector, X_NEW, FAULTY) > 0.99

    def test_a_frozen_model_needs_no_labels(self, model):
        found = over(model, y=None, method="mahalanobis").score_samples(X_NEW)
        expected = over(model, y=model.predict(X), method="mahalanobis").score_samples(X_NEW)
        np.testing.assert_allclose(found, expected)

    def test_images(self):
        def convnet():
            return nn.Sequential(nn.Conv2d(1, 40, 3), nn.ReLU(), nn.Flatten(), nn.Linear(1440, 2))

        rng = np.random.default_rng(0)
        images = rng.normal(size=(130, 1, 8, 8)).astype(np.float32)
        net = make_net(module=convnet, max_epochs=1)
        detector = NoveltyDetector(ICLAClassifier(net)).fit(images[:100], np.arange(100) % 2)
        spotted = images[100:].copy()
        spotted[:, 0, 2, 5] = 20
        assert (detector.predict(spotted) == -1).all()
        assert (detector.explain(spotted)[:, 0, 2, 5] > 0.5).all()
        with pytest.raises(ValueError, match=r"rows of shape \(1, 8, 7\)"):
            detector.predict(images[..., :7])

    @pytest.mark.parametrize("method", ["auto", "model"])
    def test_a_dict_gives_what_one_array_does(self, method):
        def split(rows):
            return {"rest": rows[:, 1:], "code": rows[:, 0].astype(int)}

        old, new = (np.c_[rows[:, 0] > 0, rows[:, 1:]] for rows in (X, X_NEW))
        joined, by_name = (
            NoveltyDetector(ICLAClassifier(make_net(module=module)), method=method).fit(rows, Y)
            for module, rows in ((Joined, old), (Named, split(old)))
        )
        np.testing.assert_allclose(by_name.p_values(split(new)), joined.p_values(new))
        parts = by_name.explain(split(new))
        np.testing.assert_allclose(np.c_[parts["code"], parts["rest"]], joined.explain(new))
        assert not parts["code"].any()
        with pytest.raises(ValueError, match="is not a dict"):
            by_name.predict(new)

    def test_a_constant_score_is_warned_of(self):
        detector = NoveltyDetector(MAPRegressor(make_net("one_target")), method="model")
        with pytest.warns(UserWarning, match="may flag nothing"):
            detector.fit(*make_data("one_target"))

    @pytest.mark.parametrize(
        ("y", "task"),
        [
            (["a", "b", "a"], "classification"),
            (Y, "classification"),
            (Y.astype(float), "classification"),
            (pd.Series(np.arange(200) // 2, dtype="category"), "classification"),
            (np.arange(200) // 2, "regression"),
            (Y + 0.5, "regression"),
            (np.c_[Y, Y], "regression"),
        ],
    )
    def test_the_task_is_guessed(self, y, task):
        assert guess_task(y) == task

    def test_task_settles_whole_numbers(self):
        detector = NoveltyDetector(task="regression", false_alarm_rate=0.2)
        detector.fit_predict(X[:30], Y[:30])
        assert not is_classifier(detector.estimator_)


class TestRows:
    @pytest.mark.parametrize(
        ("column", "value"),
        [("income", 4e6), ("age", 140), ("town", "Oz"), ("town", None), ("income", np.nan)],
    )
    def test_a_faulty_cell_is_flagged_and_named(self, on_people, column, value):
        rows = people(40, 1)[0].assign(**{column: value})
        assert (on_people.predict(rows) == -1).all()
        parts = on_people.explain(rows)
        np.testing.assert_allclose(parts.sum(1), 1)
        assert set(rows.columns[parts.argmax(1)]) == {column}

    def test_familiar_gaps_are_ordinary(self, on_people):
        rows = people(1000, 1)[0]
        assert np.mean(on_people.predict(rows[rows["rent"].isna()]) < 0) < 0.2

    def test_one_cell_is_not_lost_among_many_columns(self):
        rows = np.random.default_rng(0).normal(size=(500, 400))
        detector, shifted = NoveltyDetector().fit(rows[:300]), rows[300:].copy()
        shifted[:, 7] = 8
        assert auroc(detector, rows[300:], shifted) > 0.99

    def test_identifiers_hide_nothing(self):
        def named(rows, start):
            return pd.DataFrame(rows).assign(id=[f"r{start + i}" for i in range(len(rows))])

        old, new, faulty = (
            named(rows, 1000 * i).rename(columns=str) for i, rows in enumerate([X, X_NEW, FAULTY])
        )
        assert auroc(NoveltyDetector().fit(old), new, faulty) > 0.99

    def test_frames(self, on_people):
        rows = people(20, 1)[0]
        as_polars = pl.DataFrame({name: values.tolist() for name, values in rows.items()})
        expected = on_people.score_samples(rows)
        np.testing.assert_allclose(on_people.score_samples(as_polars), expected)
        with pytest.raises(ValueError, match=r"Column owner is where age was|'owner' is where"):
            on_people.predict(rows[rows.columns[::-1]])

    @pytest.mark.parametrize(
        "convert",
        [np.ndarray.tolist, sparse.csr_array, sparse.coo_matrix, torch.tensor, np.asfortranarray],
    )
    def test_containers(self, model, convert):
        found = over(model, convert(X)).score_samples(convert(X_NEW))
        np.testing.assert_allclose(found, over(model).score_samples(X_NEW))

    @pytest.mark.parametrize("factor", [1e3, 1e30, 1e100])
    def test_huge_values_are_flagged(self, on_people, factor):
        rows = people(20, 1)[0]
        rows["income"] *= factor
        assert np.isfinite(on_people.score_samples(rows)).all()
        assert (on_people.predict(rows) == -1).all()
        assert (on_people.explain(rows)[:, 2] > 0.99).all()

    def test_a_rows_score_ignores_the_others(self, on_people):
        rows = people(17_000, 1)[0]
        together = on_people.score_samples(rows)
        for position in (0, 511, 16_383, 16_384, 16_999):
            alone = on_people.score_samples(rows.iloc[[position]])
            np.testing.assert_allclose(alone, together[position], atol=1e-9)

    @pytest.mark.parametrize("method", METHODS)
    def test_extreme_company_changes_nothing(self, model, method):
        detector, order = over(model, method=method), np.random.default_rng(0).permutation(300)
        mixed = everything(detector, np.r_[X_NEW, 1e40 * FAULTY][order])[order.argsort()]
        np.testing.assert_allclose(mixed[:150], everything(detector, X_NEW), atol=1e-9)

    def test_a_frame_is_encoded_once(self, on_people, monkeypatch):
        sizes, encode = [], TabularEncoder._encode
        monkeypatch.setattr(
            TabularEncoder, "_encode", lambda self, X: sizes.append(len(X)) or encode(self, X)
        )
        pickle.loads(pickle.dumps(on_people)).predict(people(17_000, 1)[0])
        assert sizes == [16_384, 616]

    @pytest.mark.parametrize("as_dict", [False, True])
    @pytest.mark.parametrize("builtin", [False, True])
    def test_a_pipelines_columns_are_not_taken_for_the_inputs(self, builtin, as_dict):
        wrap = (lambda rows: {"x": rows}) if as_dict else np.asarray
        own = make_net(module=lambda: nn.Sequential(nn.Linear(2, 4).double(), MLP()))
        pipeline = make_pipeline(FirstTwo(), MAPClassifier(quick_builtin(True) if builtin else own))
        parts = NoveltyDetector(pipeline).fit(wrap(X), Y).explain(wrap(FAULTY))
        np.testing.assert_array_equal(
            (parts["x"] if as_dict else parts).argmax(1), np.arange(150) % 4
        )

    def test_too_large_an_explanation_is_refused(self, monkeypatch):
        detector = NoveltyDetector().fit(X)
        monkeypatch.setattr(scorer, "total_memory", lambda: 4000)
        with pytest.raises(MemoryError, match=r"150 × 4 needs .* fewer rows"):
            detector.explain(sparse.csr_array(X_NEW))

    @pytest.mark.parametrize("method", METHODS[:4])
    @pytest.mark.parametrize("most", [50, 1000])
    def test_weights_count_rows(self, model, method, most):
        weights, settings = np.arange(200) % 3, {"method": method, "max_reference_rows": most}
        weighted = over(model, sample_weight=weights, **settings)
        repeated = over(model, X.repeat(weights, 0), Y.repeat(weights), **settings)
        np.testing.assert_allclose(weighted.score_samples(X_NEW), repeated.score_samples(X_NEW))

    def test_storage_is_bounded(self):
        sizes = []
        for n_rows in (2000, 20_000):
            detector = NoveltyDetector(max_reference_rows=500)
            detector.fit(make_data(n=n_rows)[0], X_val=X_VAL)
            assert detector.n_reference_rows_ == 500
            sizes.append(len(pickle.dumps(detector)))
        assert sizes[1] < 1.1 * sizes[0]

    @pytest.mark.parametrize("method", METHODS[:4])
    @pytest.mark.parametrize("rows", [np.ones((60, 2)), X[:2, :2], np.c_[X[:, 0], np.zeros(200)]])
    def test_degenerate_tables(self, method, rows):
        detector = NoveltyDetector(method=method, false_alarm_rate=0.5).fit(rows)
        assert np.isfinite(detector.score_samples(X_NEW[:, :2])).all()


class TestEcosystem:
    def test_a_search_over_a_pipeline_trains_once_a_fold(self, trainings):
        pipeline = make_pipeline(StandardScaler(), NoveltyDetector(ICLAClassifier(make_net())))
        grid = {"noveltydetector__method": ["model", "auto"]}
        search = GridSearchCV(pipeline, grid, scoring=scorers.ood_auroc(FAULTY), cv=2).fit(X, Y)
        assert len(trainings) == 3
        assert search.best_params_ == {"noveltydetector__method": "auto"}
        assert search.best_score_ > 0.99
        detector, rows = unwrap(search, FAULTY)
        np.testing.assert_array_equal(detector.p_values(rows) <= 0.05, search.predict(FAULTY) < 0)

    def test_x_val_is_routed(self):
        pipeline = make_pipeline(TabularEncoder(), NoveltyDetector(), transform_input=["X_val"])
        with config_context(enable_metadata_routing=True):
            pipeline.fit(people(100, 0)[0], X_val=people(45, 1)[0])
        assert pipeline[-1].n_calibration_rows_ == 45

    def test_dask_rows_are_scored_lazily_by_partition(self, on_people):
        dask, dd = pytest.importorskip("dask"), pytest.importorskip("dask.dataframe")
        rows = people(50, 1)[0].reset_index(drop=True)
        parts = dd.from_pandas(rows, npartitions=3)
        for name in ("score_samples", "decision_function", "predict", "p_values", "explain"):
            lazy = getattr(on_people, name)(parts)
            assert lazy.numblocks[0] == 3
            found = dask.compute(lazy, scheduler="synchronous")[0]
            np.testing.assert_allclose(found, getattr(on_people, name)(rows), atol=1e-9)

    def test_dask_rows_targets_and_weights_fit(self):
        da, dd = pytest.importorskip("dask.array"), pytest.importorskip("dask.dataframe")
        weights, detector = 1 + np.arange(200) % 2, NoveltyDetector(ICLAClassifier(make_net()))
        expected = detector.fit(X, Y, weights).p_values(X_NEW)
        labels = dd.from_pandas(pd.Series(Y), npartitions=2)
        detector.fit(da.from_array(X, 70), labels, da.from_array(weights, 90))
        np.testing.assert_allclose(detector.p_values(da.from_array(X_NEW, (40, 2))), expected)

    def test_copies_and_threads_agree(self, on_people):
        rows = people(50, 1)[0]
        twins = [pickle.loads(pickle.dumps(on_people)), copy.deepcopy(on_people), *[on_people] * 6]
        with ThreadPoolExecutor(4) as pool:
            for scores in pool.map(lambda twin: twin.score_samples(rows), twins):
                np.testing.assert_allclose(scores, on_people.score_samples(rows), 0, atol=1e-12)

    def test_a_copy_keeps_its_tensors_layout(self, on_people):
        """On some processors a product's rounding follows the strides, even of a single column."""
        twin = pickle.loads(pickle.dumps(on_people))
        own, copied = (it._model.scorer.method.logits.projection for it in (on_people, twin))
        assert own.shape[1] == 1
        assert own.stride() == copied.stride()

    def test_seeding(self):
        states = torch.get_rng_state(), np.random.get_state()[1].copy()  # noqa: NPY002
        first, again, other = (
            NoveltyDetector(make_net(), random_state=seed, memory=None).fit(X, Y).offset_
            for seed in (0, 0, 1)
        )
        assert first == again != other
        assert torch.equal(states[0], torch.get_rng_state())
        np.testing.assert_array_equal(states[1], np.random.get_state()[1])  # noqa: NPY002

    @pytest.mark.parametrize(
        ("settings", "y", "message"),
        [
            ({"false_alarm_rate": 5}, None, "For 5%, pass 0.05"),
            ({"false_alarm_rate": 0}, None, "above 0 and below 1"),
            ({"method": "lof"}, None, "method must be one of"),
            ({"max_reference_rows": 0}, None, "positive integer"),
            ({"method": "model"}, None, "needs a model"),
            ({"estimator": make_net()}, None, "requires y"),
            ({"estimator": LogisticRegression()}, Y, "got LogisticRegression"),
            ({"estimator": LaplaceClassifier(), "task": "regression"}, Y, "Leave task"),
            ({}, Y[:-1], "inconsistent numbers"),
            ({}, np.array(["a", None] * 100), "missing or unusable label"),
        ],
    )
    def test_errors(self, settings, y, message):
        detector = NoveltyDetector(**settings)
        with pytest.raises(ValueError, match=message):
            detector.fit(X, y)
        with pytest.raises(NotFittedError):
            detector.explain(X)

    def test_columns_with_integer_labels_are_not_misread(self):
        detector = NoveltyDetector(ICLAClassifier(make_net())).fit(pd.DataFrame(X), Y)
        with pytest.raises(ValueError, match=r"Column 3 .*is where 0 was"):
            detector.predict(pd.DataFrame(X)[[3, 2, 1, 0]])

    def test_nan_is_named_before_it_reaches_a_users_net(self):
        rows = pd.DataFrame(X, columns=list("abcd")).copy()
        rows.loc[170, "c"] = np.nan
        with pytest.raises(ValueError, match=r"'c' of X contains NaN, first in row 170"):
            NoveltyDetector(make_net()).fit(rows, Y)
