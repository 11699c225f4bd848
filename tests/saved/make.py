"""Save the small models that the present format's folder lacks: ``python -m tests.saved.make``.

Each has three files: the pickle, its predictions (``.txt``), and its attributes with the results of
carrying on from it (``.json``). No file is ever rewritten, and no case is changed once it is saved.
"""

import gzip
import json
import pickle
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import sklearn
import torch
from sklearn.base import clone, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.gaussian_process.kernels import RBF
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch import NeuralNetClassifier
from skorch.dataset import ValidSplit
from torch import nn

import sklaplace as sl
from sklaplace import datasets, metrics, scorers
from sklaplace._saving.plain import FORMAT_VERSION
from sklaplace.diagnostics import curvature_spectrum
from sklaplace.kernels import DoubleSidedCubicSpline
from sklaplace.model_selection import ClusterSplit, TailSplit
from sklaplace.nets import ACET, SAM, FisherPenalty, OutlierExposure, TabularNetClassifier, freeze
from tests.saved.inputs import (
    Named,
    Unusual,
    compressed,
    convolutions,
    dated,
    declared,
    examples,
    exposed,
    images,
    named,
    numbers,
    raw,
    repeated,
    typed,
)
from tests.saved.results import description, plain, predictions
from tests.support import MLP, QUICK, everything, frozen_net, make_net, quick_builtin


def with_softmax():
    return nn.Sequential(MLP(), nn.LayerNorm(3).double(), nn.Softmax(dim=1))


def with_least_kernel(model):
    if str(getattr(model, "kernel_variance", "")) == "auto" and model.outliers is None:
        model.set_params(kernel_variance="nll")
    return model


# How a model is fitted.


def fit(model, case):
    return model.fit(*case.examples())


def fit_without_y(model, case):
    return model.fit(case.examples()[0])


def fit_with_validation(model, case):
    X_val, y_val = case.examples(seed=3)
    return model.fit(*case.examples(), X_val=X_val, y_val=y_val)


def fit_with_groups(model, case):
    return model.fit(*case.examples(), groups=np.arange(case.n_rows) // 4)


def fit_with_weights(model, case):
    return model.fit(*case.examples(), sample_weight=np.arange(case.n_rows) % 3)


def fit_and_recalibrate(model, case):
    """Fit with groups, so that the net remembers its splits, and then follow changed targets."""
    X, y = examples(case.form, case.task, 200, seed=4)
    y = y * (np.arange(200) % 3 == 0) * (1 if is_classifier(model) else 9)
    return fit_with_groups(model, case).recalibrate(X, y)


def leave(model, case):
    return model


# How it is asked.


def after_fitting(model, X):
    return everything(with_least_kernel(clone(model)).fit(*examples(numbers, "multiclass")), X)


def with_explanation(model, X):
    return np.c_[predictions(model, X), model.explain_uncertainty(X)]


def with_distribution(model, X):
    covariance, mean = model.predict(X, return_cov=True)[1], model.predict_distribution(X).mean()
    return np.c_[everything(model, X), model.predict_interval(X), mean, covariance]


def with_a_new_level(model, X):
    return predictions(model, X.assign(d=["u", "v", "w", None]))


def with_totals(model, X):
    found = model.predict_total(X, [0, 0, 1, 1])
    more = model.predict_proba_interval(X) if is_classifier(model) else model.predict(X)
    return np.r_[found.low.ravel(), found.high.ravel(), more.ravel()]


def with_requests(model, X):
    with sklearn.config_context(enable_metadata_routing=True):
        routed = model.get_metadata_routing().consumes("fit", ["importance", "X_val", "y_val"])
    assert routed == {"importance", "y_val"}
    return everything(model, X)


def with_scores(search, X):
    scores = [search.scorer_[name](search, X, [0, 1, 2, 1]) for name in sorted(search.scorer_)]
    return np.c_[everything(*sl.unwrap(search, X)), np.tile(scores, (len(X), 1))]


def scorers_and_generators(saved, X):
    X, y = examples(numbers, "multiclass")
    labels = sl.MAPClassifier(make_net()).fit(X, y), X, y
    X, y = examples(numbers, "one_target")
    values = sl.MAPRegressor(make_net("one_target")).fit(X, y), X, y
    for module in (metrics, datasets):
        assert all(getattr(module, name) is kept for name, kept in saved[module.__name__].items())
    scores = [scorer(*labels) for scorer in saved["for labels"]]
    return np.array(scores + [scorer(*values) for scorer in saved["for values"]])


def fields(results, X):
    latent, uncertainty = results
    return np.c_[latent.mean, latent.variance, uncertainty.total, np.transpose(uncertainty)]


# How it carries on, once loaded. Each returns numbers by name.


def recalibrate(model, case):
    return {"predictions": case.answer(model.recalibrate(*case.examples(seed=5)))}


def _partial_fits(model, case, **validation):
    said = {}
    for seed in (2, 4):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model.partial_fit(*case.examples(seed=seed), **validation)
        said[f"{seed}: warnings"] = sum("partial_fit keeps" in str(w.message) for w in caught)
        said[f"{seed}: prior_precision_"] = model.prior_precision_
        said[f"{seed}: predictions"] = case.answer(model)
    return said


def partial_fit(model, case):
    return _partial_fits(model, case)


def partial_fit_with_validation(model, case):
    X_val, y_val = case.examples(seed=3)
    return _partial_fits(model, case, X_val=X_val, y_val=y_val)


def rgpr_over_it(model, case):
    kind = sl.RGPRClassifier if is_classifier(model) else sl.RGPRRegressor
    return {
        way.__name__: case.answer(way(kind(FrozenEstimator(model), kernel_variance="nll"), case))
        for way in (fit, fit_with_validation)
    }


def kept_spectrum(model, case):
    return {"largest": curvature_spectrum(model)[:8]}


def spectrum_on_rows(model, case):
    return {"largest": curvature_spectrum(model, *case.examples())[:8]}


ADDING = (partial_fit, partial_fit_with_validation)
BASE = (rgpr_over_it, spectrum_on_rows)
LAPLACE = (*BASE, kept_spectrum)


@dataclass(frozen=True)
class Case:
    """A model, the form of its rows, its task, and how it is fitted, asked and carried on."""

    build: Callable
    form: Callable = numbers
    task: str = "multiclass"
    fit: Callable = fit
    ask: Callable = predictions
    then: tuple[Callable, ...] = ()
    n_rows: int = 40

    def examples(self, seed=0):
        return examples(self.form, self.task, self.n_rows, seed)

    def answer(self, model):
        return self.ask(model, examples(lambda X: self.form(X[:4]), self.task, seed=1)[0])


def frozen(task="multiclass"):
    return frozen_net(task, *examples(numbers, task))


def frozen_fitted(model, form=numbers, task="multiclass"):
    return FrozenEstimator(model.fit(*examples(form, task)))


def small(net=None, **options):
    """Return a Laplace classifier that takes little room."""
    options = {"subset_of_weights": "last_layer", "hessian_structure": "kron", **options}
    return sl.LaplaceClassifier(make_net() if net is None else net, **options)


def small_builtin(classifier=True, **options):
    return quick_builtin(classifier).set_params(width=4, max_epochs=10, **options)


def over_all_weights(module, structure):
    return small(make_net(module=module), subset_of_weights="all", hessian_structure=structure)


def detector(estimator=None, **options):
    return sl.NoveltyDetector(estimator, false_alarm_rate=0.2, **options)


def drift(model, X):
    report = sl.diagnostics.drift_report(model, X)
    return np.column_stack([report.shift, report.training, report.column_p_value])


def search():
    scoring = {"nll": scorers.neg_nll, "auroc": scorers.ood_auroc(datasets.far_away)}
    grid = {"laplaceclassifier__prior_precision": [1.0, 10.0]}
    pipeline = make_pipeline(StandardScaler(), small())
    return GridSearchCV(pipeline, grid, scoring=scoring, refit="nll", cv=2, error_score="raise")


def requesting():
    with sklearn.config_context(enable_metadata_routing=True):
        return small().set_fit_request(sample_weight="importance", X_val=False)


def functions():
    """Return what a search, or an estimator's ``outliers``, may hold."""
    public = {
        module.__name__: {name: getattr(module, name) for name in module.__all__}
        for module in (metrics, datasets)
    }
    del public["sklaplace.datasets"]["UCI_NAMES"]
    return public | {
        "for labels": [
            scorers.neg_ece,
            scorers.neg_brier.set_score_request(sample_weight=False),
            scorers.ood_auprc(datasets.permuted_columns),
            scorers.ood_auroc(partial(datasets.scaled_columns, factor=3)),
            scorers.neg_fpr95(3 * examples(numbers, "multiclass", seed=5)[0]),
        ],
        "for values": [scorers.neg_nll, scorers.neg_crps],
    }


def results():
    X, y = examples(numbers, "multiclass")
    model = small().fit(X, y)
    return model.predict_latent(X[:4]), model.predict_uncertainty(X[:4])


def regression():
    return make_net("targets")


GP = {"n_inducing": 8, "max_iter": 5}
Targets = partial(Case, task="targets")

CASES = {
    # One of each estimator.
    "laplace_classifier": Case(
        lambda: sl.LaplaceClassifier(
            NeuralNetClassifier(with_softmax, train_split=None, **QUICK),
            hessian_structure="diag",
            link="mc",
        ),
        then=LAPLACE,
    ),
    "laplace_regressor": Targets(
        lambda: sl.LaplaceRegressor(
            regression(), subset_of_weights="last_layer", noise="heteroscedastic"
        ),
        then=LAPLACE,
    ),
    "icla_classifier": Case(lambda: sl.ICLAClassifier(make_net()), then=BASE),
    "deep_kernel_classifier": Case(
        lambda: sl.DeepKernelClassifier(make_net(), **GP), then=(rgpr_over_it,)
    ),
    "deep_kernel_regressor": Targets(
        lambda: sl.DeepKernelRegressor(regression(), **GP), then=(rgpr_over_it,)
    ),
    "residual_gp_classifier": Case(
        lambda: sl.ResidualGPClassifier(make_net(), n_inducing=8), then=(rgpr_over_it,)
    ),
    "residual_gp_regressor": Targets(
        lambda: sl.ResidualGPRegressor(regression(), kernel=DoubleSidedCubicSpline()),
        then=(rgpr_over_it,),
    ),
    "residual_gp_over_a_regressor": Targets(
        lambda: sl.ResidualGPRegressor(Ridge()), then=(rgpr_over_it,)
    ),
    "svgp_classifier_raw": Case(lambda: sl.SVGPClassifier(**GP), raw, then=(rgpr_over_it,)),
    "svgp_regressor_raw": Targets(lambda: sl.SVGPRegressor(**GP), raw, then=(rgpr_over_it,)),
    "swag_classifier": Case(
        lambda: sl.SWAGClassifier(
            make_net(optimizer=SAM, callbacks=[FisherPenalty()]), n_iterates=3
        ),
        then=BASE,
    ),
    "swag_regressor": Targets(lambda: sl.SWAGRegressor(regression(), n_iterates=3), then=BASE),
    "duq_classifier_raw": Case(
        lambda: sl.DUQClassifier(TabularNetClassifier(max_epochs=20, width=8)), raw
    ),
    "ensemble_classifier": Case(lambda: sl.DeepEnsembleClassifier(make_net(), n_estimators=2)),
    "ensemble_regressor_raw": Targets(
        lambda: sl.DeepEnsembleRegressor(quick_builtin(False), n_estimators=2), raw
    ),
    "rgpr_classifier_raw": Case(lambda: sl.RGPRClassifier(quick_builtin(True)), raw, then=LAPLACE),
    "rgpr_regressor_raw": Targets(
        lambda: sl.RGPRRegressor(
            sl.LaplaceRegressor(
                quick_builtin(False), hessian_structure="kron", noise="heteroscedastic"
            )
        ),
        raw,
        then=LAPLACE,
    ),
    "map_classifier": Case(lambda: sl.MAPClassifier(make_net()), then=BASE),
    "map_regressor": Targets(lambda: sl.MAPRegressor(regression()), then=BASE),
    "novelty_raw": Case(lambda: detector(quick_builtin(True)), raw),
    "novelty_knn": Case(lambda: detector(make_net(), method="knn")),
    "novelty_mahalanobis": Case(lambda: detector(make_net(), method="mahalanobis")),
    "novelty_neco": Case(lambda: detector(make_net(), method="neco")),
    # Frozen nets, which can take more rows.
    "frozen_kron_classifier": Case(
        lambda: small(frozen(), subset_of_weights="all"), then=ADDING + LAPLACE
    ),
    "frozen_diag_one_logit": Case(
        lambda: small(frozen("one_logit"), hessian_structure="diag", curvature="ef"),
        task="one_logit",
        then=ADDING + LAPLACE,
    ),
    "frozen_full_regressor": Targets(
        lambda: sl.LaplaceRegressor(frozen("targets"), hessian_structure="full"),
        then=ADDING + LAPLACE,
    ),
    "frozen_function_space_regressor": Case(  # It has fewer rows than weights, until it gets more.
        lambda: sl.LaplaceRegressor(
            frozen("one_target"), hessian_structure="full", prior_precision="marglik"
        ),
        task="one_target",
        then=ADDING + LAPLACE,
    ),
    "frozen_function_space_convolutions": Case(
        lambda: sl.LaplaceClassifier(
            frozen_net("multiclass", *examples(images, "multiclass"), convolutions),
            subset_of_weights="all",
            hessian_structure="full",
        ),
        images,
        then=ADDING + LAPLACE,
        n_rows=5,
    ),
    "frozen_icla": Case(lambda: sl.ICLAClassifier(frozen()), then=ADDING),
    "frozen_icla_identity": Case(
        lambda: sl.ICLAClassifier(frozen(), prior_precision="marglik", tuning_curvature="identity"),
        then=ADDING + BASE,
    ),
    "frozen_rgpr_classifier": Case(
        lambda: sl.RGPRClassifier(small(frozen()), outliers=datasets.uniform_noise),
        then=ADDING + LAPLACE,
    ),
    "frozen_rgpr_regressor": Targets(
        lambda: sl.RGPRRegressor(sl.LaplaceRegressor(frozen("targets"), hessian_structure="kron")),
        then=ADDING,
    ),
    "frozen_builtin": Case(
        lambda: small(frozen_fitted(small_builtin(), raw)), raw, then=ADDING + LAPLACE
    ),
    "frozen_module": Case(
        lambda: small(freeze(MLP(1), classes=[1, 0]), subset_of_weights=["first", "last"]),
        task="one_logit",
        ask=with_explanation,
        then=ADDING + LAPLACE,
    ),
    # Kinds of module, and of input.
    "class_weights": Case(
        lambda: sl.RGPRClassifier(small(small_builtin()), class_weight="balanced"),
        raw,
        ask=with_explanation,
        then=(rgpr_over_it,),
    ),
    "named_inputs": Case(lambda: sl.RGPRClassifier(small(make_net(module=Named))), named),
    "unusual_layers_kron": Case(lambda: over_all_weights(Unusual, "kron"), then=LAPLACE),
    "unusual_layers_full": Case(lambda: over_all_weights(Unusual, "full"), then=LAPLACE),
    "convolutions_kron": Case(lambda: over_all_weights(convolutions, "kron"), images, then=LAPLACE),
    "convolutions_full": Case(lambda: over_all_weights(convolutions, "full"), images, then=LAPLACE),
    "dates_and_rare_values": Case(lambda: sl.RGPRClassifier(small(small_builtin())), dated),
    "heteroscedastic_builtin": Case(
        lambda: sl.LaplaceRegressor(
            small_builtin(False), subset_of_weights="last_layer", noise="heteroscedastic"
        ),
        raw,
        "fanning",
        then=LAPLACE,
        n_rows=100,
    ),
    "flexible_builtin": Case(
        lambda: sl.RGPRRegressor(small_builtin(False), distribution="flexible"),
        raw,
        "fanning",
        n_rows=100,
    ),
    "costs_builtin": Case(
        lambda: sl.RGPRRegressor(
            sl.LaplaceRegressor(small_builtin(False), subset_of_weights="last_layer")
        ),
        raw,
        "costs",
        ask=with_distribution,
        then=(rgpr_over_it,),
        n_rows=100,
    ),
    "costs_frozen": Case(
        lambda: sl.LaplaceRegressor(frozen("one_target"), distribution="flexible"),
        task="costs",
        ask=with_distribution,
        then=(*ADDING, rgpr_over_it),
        n_rows=100,
    ),
    "costs_ensemble": Case(
        lambda: sl.DeepEnsembleRegressor(make_net("one_target"), n_estimators=2),
        task="costs",
        ask=with_distribution,
        n_rows=100,
    ),
    "counts": Case(
        lambda: sl.RGPRRegressor(make_net("one_target", criterion=nn.PoissonNLLLoss)),
        task="counts",
        ask=with_distribution,
        then=(rgpr_over_it,),
    ),
    "costs_over_an_exposure": Case(
        lambda: sl.MAPRegressor(small_builtin(False, exposure="years")),
        exposed,
        "costs",
        ask=with_distribution,
        n_rows=100,
    ),
    "costs_recalibrated": Case(
        lambda: sl.MAPRegressor(small_builtin(False), target_bounds=(0, None)),
        task="costs",
        fit=fit_and_recalibrate,
        ask=with_distribution,
        then=(recalibrate,),
    ),
    "classes_recalibrated": Case(
        lambda: small(small_builtin()), fit=fit_and_recalibrate, then=(recalibrate,)
    ),
    "counts_under_a_gp": Case(
        lambda: sl.ResidualGPRegressor(
            make_net("one_target", criterion=nn.PoissonNLLLoss), n_inducing=8
        ),
        task="counts",
    ),
    "durations": Case(
        lambda: sl.MAPRegressor(small_builtin(False)),
        task="durations",
        ask=lambda model, X: model.predict_distribution(X).cdf(np.timedelta64(1, "s")),
    ),
    "keys_of_a_dict": Case(lambda: sl.MAPClassifier(small_builtin(), class_weight={1: 3})),
    "read_from_text": Case(
        lambda: sl.MAPRegressor(small_builtin(False)), typed, "one_target", n_rows=300
    ),
    "capped_and_declared": Case(
        lambda: sl.MAPRegressor(small_builtin(False)),
        declared,
        "capped",
        ask=with_distribution,
        n_rows=100,
    ),
    "partners_classifier": Case(
        lambda: sl.MAPClassifier(small_builtin(partners=True)), repeated, n_rows=120
    ),
    "partners_regressor": Case(
        lambda: sl.MAPRegressor(small_builtin(False, partners=True), distribution="normal"),
        repeated,
        "costs",
        n_rows=120,
    ),
    "monotone": Case(
        lambda: sl.MAPRegressor(
            small_builtin(False, partners=True, monotonic_cst={"level": 1, "grade": 1}),
            distribution="normal",
        ),
        declared,
        "capped",
        n_rows=120,
    ),
    "totals_of_groups": Targets(
        lambda: sl.MAPRegressor(small_builtin(False)), fit=fit_with_groups, ask=with_totals
    ),
    "new_levels": Case(
        lambda: sl.LaplaceRegressor(small_builtin(False), hessian_structure="kron", cv=3),
        raw,
        "one_target",
        ask=with_a_new_level,
    ),
    "rgpr_edges": Targets(lambda: sl.RGPRRegressor(small_builtin(False))),
    "base_rates": Case(lambda: sl.RGPRClassifier(small_builtin())),
    "counts_of_classes": Case(lambda: sl.MAPClassifier(small_builtin()), ask=with_totals),
    "low_rank_builtin": Targets(
        lambda: sl.LaplaceRegressor(small_builtin(False), hessian_structure="lowrank"), n_rows=30
    ),
    "novelty_by_consensus": Case(lambda: sl.NoveltyDetector(small(), false_alarm_rate=0.2)),
    "student": Targets(lambda: sl.MAPRegressor(small_builtin(False)), n_rows=12),
    "flexible_with_bounds": Targets(
        lambda: sl.MAPRegressor(regression(), distribution="flexible", target_bounds=(-20, None)),
        n_rows=80,
    ),
    "map_builtin": Case(lambda: sl.MAPClassifier(small_builtin()), raw, then=BASE),
    "swag_builtin": Targets(
        lambda: sl.SWAGRegressor(small_builtin(False), n_iterates=3, steps_per_iterate=2), raw
    ),
    "deep_kernel_builtin": Case(lambda: sl.DeepKernelClassifier(small_builtin(), **GP), raw),
    "residual_gp_builtin": Case(
        lambda: sl.ResidualGPRegressor(small_builtin(False), n_inducing=8, noise="heteroscedastic"),
        raw,
        "fanning",
    ),
    "residual_gp_sklearn_kernel": Case(
        lambda: sl.ResidualGPRegressor(Ridge(), kernel=RBF()), task="one_target"
    ),
    "residual_gp_over_a_frozen_regressor": Targets(
        lambda: sl.ResidualGPRegressor(frozen_fitted(Ridge(), task="targets"), n_inducing=8),
        fit=fit_with_validation,
    ),
    "weights_and_a_split": Case(
        lambda: small(make_net(train_split=ValidSplit(4), module__dtype=torch.float32)),
        compressed,
        fit=fit_with_weights,
    ),
    "under_clusters": Case(lambda: small(small_builtin(), cv=ClusterSplit(3)), raw),
    "under_tails": Targets(
        lambda: sl.RGPRRegressor(small_builtin(False), cv=TailSplit(side="high")), raw
    ),
    # Penalties.
    "outlier_exposure": Case(
        lambda: small(make_net(callbacks=[OutlierExposure(datasets.far_away)]))
    ),
    "acet": Case(lambda: small(make_net(callbacks=[ACET(n_steps=1)]))),
    "outlier_exposure_builtin": Case(
        lambda: small(small_builtin(callbacks=[OutlierExposure(examples(raw, "binary", 9, 5)[0])])),
        raw,
    ),
    "acet_builtin": Case(
        lambda: small(small_builtin(callbacks=[ACET(n_steps=1)], optimizer=SAM)), raw
    ),
    # Parts on their own.
    "net_classifier": Case(small_builtin, raw, ask=lambda net, X: net.predict_proba(X)),
    "net_regressor": Targets(lambda: small_builtin(False), raw, ask=lambda net, X: net.predict(X)),
    "encoder": Case(
        lambda: sl.TabularEncoder(max_categories=3), dated, ask=lambda part, X: part.transform(X)
    ),
    "unfitted": Case(lambda: sl.RGPRClassifier(small()), fit=leave, ask=after_fitting),
    "functions": Case(functions, fit=leave, ask=scorers_and_generators),
    "results": Case(results, fit=leave, ask=fields),
    # Estimators inside others.
    "rgpr_over_a_frozen_base": Case(lambda: sl.RGPRClassifier(frozen_fitted(small()))),
    "rgpr_over_rgpr": Case(lambda: sl.RGPRClassifier(sl.RGPRClassifier(small(), layers=[]))),
    "rgpr_over_map": Targets(lambda: sl.RGPRRegressor(sl.MAPRegressor(regression()))),
    "rgpr_over_swag": Case(
        lambda: sl.RGPRClassifier(sl.SWAGClassifier(make_net(), n_iterates=3, steps_per_iterate=2))
    ),
    "rgpr_over_a_gp": Targets(lambda: sl.RGPRRegressor(sl.SVGPRegressor(**GP)), raw),
    "duq_own_net": Case(lambda: sl.DUQClassifier(make_net(), centroid_size=4)),
    "duq_frozen_net": Case(lambda: sl.DUQClassifier(frozen(), centroid_size=4, temperature=1.0)),
    "ensemble_over_an_instance": Case(
        lambda: sl.DeepEnsembleClassifier(make_net(module=MLP()), n_estimators=2)
    ),
    "novelty_named_inputs": Case(lambda: detector(small(make_net(module=Named))), named),
    "novelty_images": Case(lambda: detector(small(make_net(module=convolutions))), images),
    "novelty_no_model": Case(detector, dated, fit=fit_without_y),
    "novelty_with_a_census": Case(detector, raw, fit=fit_without_y, ask=drift),
    "novelty_over_a_pipeline": Case(lambda: detector(make_pipeline(StandardScaler(), small()))),
    "novelty_over_duq": Case(
        lambda: detector(sl.DUQClassifier(TabularNetClassifier(max_epochs=5, width=4))), raw
    ),
    "novelty_over_a_frozen_model": Case(
        lambda: detector(frozen_fitted(small())), fit=fit_with_validation
    ),
    "novelty_over_a_regressor": Targets(lambda: detector(sl.MAPRegressor(regression()))),
    "novelty_by_the_model": Case(lambda: detector(small(), method="model")),
    "search": Case(search, ask=with_scores),
    "fit_request": Case(requesting, ask=with_requests),
}


def load(path):
    return pickle.loads(gzip.decompress(path.read_bytes()))


def write(stem, case):
    """Write whichever of a case's files are missing."""
    saved, said, record = (stem.with_suffix(end) for end in (".pickle.gz", ".txt", ".json"))
    if not saved.exists():
        torch.manual_seed(0)
        model = case.fit(case.build(), case)
        saved.write_bytes(gzip.compress(pickle.dumps(model), mtime=0))
        np.savetxt(said, case.answer(model))
    if not record.exists():
        parts = {"description": description(load(saved))}
        for step in case.then:
            parts[step.__name__] = {k: plain(v) for k, v in step(load(saved), case).items()}
        record.write_text(json.dumps(parts) + "\n")


#: Predictions are no model, and only format 1 has a reader that keeps their classes' paths.
FORMAT_1_ONLY = {"results"}


#: Ends the name of a case that format 2 had saved, and that was opened and saved again.
FROM_FORMAT_2 = "_from_format2"
SAVED_AGAIN = ("costs_builtin", "costs_ensemble", "student", "novelty_by_consensus")


def main():
    folder = Path(__file__).parent / f"format{FORMAT_VERSION}"
    folder.mkdir(exist_ok=True)
    for name in CASES.keys() - FORMAT_1_ONLY:
        write(folder / name, CASES[name])
    for name in SAVED_AGAIN:
        build = partial(load, folder.with_name("format2") / f"{name}.pickle.gz")
        write(folder / f"{name}{FROM_FORMAT_2}", replace(CASES[name], build=build, fit=leave))


if __name__ == "__main__":
    from tests.saved import make  # So that pickles name this module, and not __main__.

    make.main()
