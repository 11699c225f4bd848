"""Record what freshly fitted models say, to check that a change to the code leaves it alone.

    python -m tests.saved.refit write FILE [SUBSTRING] [--portable]
    python -m tests.saved.refit compare FILE [SUBSTRING]

Write a file before the change and compare after it, on one machine: training in float32 does not
repeat across processors. The cases in ``PORTABLE`` do, and ``test_refit.py`` holds them to a
release's results.
"""

import argparse
import warnings
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from sklearn.ensemble import RandomForestRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.gaussian_process.kernels import RBF
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch.dataset import ValidSplit
from torch import nn

import sklaplace as sl
from sklaplace.datasets import far_away, permuted_columns, uniform_noise
from sklaplace.kernels import DoubleSidedCubicSpline
from sklaplace.nets import ACET, SAM, FisherPenalty, OutlierExposure, TabularNetClassifier
from tests.saved.inputs import (
    Named,
    Unusual,
    compressed,
    convolutions,
    dated,
    examples,
    images,
    named,
    numbers,
    raw,
)
from tests.saved.make import with_released_defaults
from tests.saved.results import description, is_numeric, predictions
from tests.support import MLP, frozen_net, make_net, quick_builtin

#: Differences are relative to a value's size plus this, so that rounding around zero is not one.
FLOOR = 1e-6


@dataclass(frozen=True)
class Case:
    """``build`` takes the case. ``batches`` has the sizes for ``partial_fit``, in place of fit."""

    build: Any
    task: str = "multiclass"
    form: Any = numbers
    n_rows: int = 60
    weights: bool = False
    duplicates: bool = False
    validation: bool = False
    with_y: bool = True
    batches: tuple[int, ...] = ()
    as_released: bool = False

    @property
    def classifier(self):
        return self.task in ("multiclass", "binary", "one_logit")

    @property
    def _net_task(self):
        return "one_target" if self.task == "fanning" else self.task

    def net(self, **options):
        return make_net(self._net_task, **options)

    def frozen(self, module=MLP, **options):
        return frozen_net(self._net_task, *self.examples(), module, **options)

    def builtin(self, **options):
        return quick_builtin(self.classifier).set_params(**options)

    def examples(self, n_rows=None, seed=0):
        X, y = examples(numbers, self.task, n_rows or self.n_rows, seed)
        rows = np.arange(len(y)) % (2 * len(y) // 3 if self.duplicates else len(y))
        return self.form(X[rows]), y[rows]

    def new_rows(self):
        """Return ordinary rows and a far one. A frame gets unseen values, and a new gap."""
        X = self.form(examples(numbers, self.task, 5, seed=1)[0] * np.c_[[1, 1, 1, 1, 8]])
        if self.form is raw:
            X.loc[1, "d"], X.loc[2, "a"], X.loc[3, "d"] = "unseen", np.nan, None
        return X

    def _arguments(self, n_rows, seed, validation):
        X, y = self.examples(n_rows, seed)
        arguments = {"X": X, "y": y if self.with_y else None}
        if self.weights:
            arguments["sample_weight"] = np.arange(n_rows) % 4 * 0.75
        if validation:
            arguments["X_val"], arguments["y_val"] = self.examples(30, seed=2)
        return arguments

    def fitted(self):
        """Yield the model after each call that fits it."""
        torch.manual_seed(0)
        model = self.build(self)
        if not self.batches:
            yield model.fit(**self._arguments(self.n_rows, 0, self.validation))
        for position, size in enumerate(self.batches):
            last = position == len(self.batches) - 1
            yield model.partial_fit(**self._arguments(size, 3 * position, self.validation and last))


# What an estimator wraps: each takes the case.
own, frozen, builtin = Case.net, Case.frozen, Case.builtin
split = partial(own, train_split=ValidSplit(4))
single = partial(own, module__dtype=torch.float32, module__activation=nn.ReLU)
single_split = partial(single, train_split=ValidSplit(4))
single_frozen = partial(frozen, module__dtype=torch.float32)


def given(estimator):
    return lambda case: clone(estimator)


def trained(build):
    return lambda case: FrozenEstimator(build(case).fit(*case.examples()))


def maker(for_classes, for_values, **defaults):
    """Return a function that describes an estimator, of whichever class suits a case's task."""

    def describe(inner=own, **options):
        def build(case):
            kind = for_classes if case.classifier else for_values
            wrapped = [] if inner is None else [inner(case)]
            model = kind(*wrapped, memory=None, **defaults | options)
            return with_released_defaults(model) if case.as_released else model

        return build

    return describe


GP = {"n_inducing": 8, "max_iter": 5}
laplace = maker(sl.LaplaceClassifier, sl.LaplaceRegressor)
icla = maker(sl.ICLAClassifier, None)
point = maker(sl.MAPClassifier, sl.MAPRegressor)
rgpr = maker(sl.RGPRClassifier, sl.RGPRRegressor)
swag = maker(sl.SWAGClassifier, sl.SWAGRegressor, n_iterates=4, steps_per_iterate=3)
duq = maker(sl.DUQClassifier, None, centroid_size=4)
ensemble = maker(sl.DeepEnsembleClassifier, sl.DeepEnsembleRegressor, n_estimators=2)
svgp = partial(maker(sl.SVGPClassifier, sl.SVGPRegressor, **GP), None)
deep_kernel = maker(sl.DeepKernelClassifier, sl.DeepKernelRegressor, **GP)
residual = maker(partial(sl.ResidualGPClassifier, **GP), sl.ResidualGPRegressor)
detector = maker(sl.NoveltyDetector, sl.NoveltyDetector, false_alarm_rate=0.2)


def scaled(build):
    return lambda case: make_pipeline(StandardScaler(), build(case))


def _every_approximation():
    choices = product(("full", "kron", "diag"), ("all", "last_layer"), ("ggn", "ef"))
    for structure, subset, curvature in choices:
        build = laplace(hessian_structure=structure, subset_of_weights=subset, curvature=curvature)
        for task in ("multiclass", "targets"):
            yield f"laplace {structure} {subset} {curvature} {task}", Case(build, task)


KRON = {"hessian_structure": "kron", "subset_of_weights": "all"}
FULL = {"hessian_structure": "full", "subset_of_weights": "all"}

#: Users' float64 nets, and scikit-learn's regressors.
PORTABLE = {
    **dict(_every_approximation()),
    "laplace marglik probit": Case(laplace(prior_precision="marglik", link="probit"), "binary"),
    "laplace nll mc": Case(laplace(split, prior_precision="nll", link="mc", ood_score="entropy")),
    "laplace fixed prior": Case(
        laplace(prior_precision=2.0, link="centered_probit", ood_score="mutual_information")
    ),
    "laplace one logit": Case(laplace(ood_score="variance"), "one_logit", weights=True),
    "laplace named layer": Case(laplace(last_layer_name="last"), duplicates=True),
    "laplace validation": Case(laplace(), weights=True, validation=True),
    "laplace frozen": Case(laplace(frozen), weights=True),
    "laplace frozen validation": Case(laplace(frozen), "targets", validation=True),
    "laplace noise given": Case(laplace(noise=[0.3, 0.8], prior_precision="marglik"), "targets"),
    "laplace noise constant": Case(laplace(noise="constant", prior_precision="nll"), "fanning"),
    "laplace noise marglik": Case(laplace(prior_precision="marglik"), "targets"),
    "laplace noise heteroscedastic": Case(laplace(noise="heteroscedastic"), "fanning", n_rows=150),
    "laplace function space": Case(laplace(**FULL), n_rows=15),
    "laplace unusual kron": Case(laplace(partial(own, module=Unusual), **KRON)),
    "laplace unusual full": Case(laplace(partial(own, module=Unusual), **FULL), n_rows=12),
    "laplace convolutions kron": Case(
        laplace(partial(own, module=convolutions), **KRON), form=images
    ),
    "laplace convolutions full": Case(
        laplace(partial(own, module=convolutions), **FULL), form=images
    ),
    "laplace sparse": Case(laplace(), form=compressed),
    "laplace sam fisher": Case(laplace(partial(own, optimizer=SAM, callbacks=[FisherPenalty()]))),
    "laplace outlier exposure": Case(laplace(partial(own, callbacks=[OutlierExposure(far_away)]))),
    "laplace acet": Case(laplace(partial(own, callbacks=[ACET(n_steps=2)]))),
    "icla": Case(icla(), weights=True),
    "icla identity": Case(icla(tuning_curvature="identity"), "one_logit"),
    "icla nll": Case(icla(split, prior_precision="nll")),
    "map classifier": Case(point()),
    "map regressor": Case(point(split, noise="heteroscedastic"), "fanning"),
    "rgpr classifier": Case(rgpr(), weights=True, duplicates=True),
    "rgpr regressor": Case(rgpr(split), "targets"),
    "rgpr outlier function": Case(rgpr(outliers=uniform_noise), "one_logit", weights=True),
    "rgpr outlier rows": Case(
        rgpr(outliers=9 * examples(numbers, "binary", 20, 7)[0]), "one_target", validation=True
    ),
    "rgpr fixed": Case(
        rgpr(kernel_variance=[0.1, 0.2, 0.3], layers=["act1", "last:input"], prior_precision=3.0)
    ),
    "rgpr dict": Case(rgpr(partial(own, module=Named)), form=named, weights=True),
    "rgpr sparse": Case(rgpr(), "one_target", compressed),
    "rgpr over a frozen base": Case(rgpr(trained(laplace())), validation=True),
    "rgpr over icla": Case(rgpr(icla())),
    "rgpr over map": Case(rgpr(point()), "targets"),
    "rgpr over swag": Case(rgpr(swag())),
    "rgpr over rgpr": Case(rgpr(rgpr(layers=[]), outliers=far_away)),
    "rgpr over deep kernel": Case(rgpr(deep_kernel()), "one_target"),
    "rgpr over residual gp": Case(rgpr(residual(given(Ridge()))), "one_target"),
    "partial_fit kron": Case(laplace(frozen, **KRON), weights=True, batches=(30, 20, 10)),
    "partial_fit diag": Case(
        laplace(frozen, hessian_structure="diag"), "one_logit", validation=True, batches=(30, 30)
    ),
    "partial_fit full": Case(laplace(frozen, **FULL), "targets", batches=(10, 10, 60)),
    "partial_fit marglik": Case(
        laplace(frozen, prior_precision="marglik"), "one_target", batches=(30, 30)
    ),
    "partial_fit icla": Case(icla(frozen), batches=(30, 30)),
    "partial_fit rgpr classifier": Case(rgpr(frozen), validation=True, batches=(30, 20, 10)),
    "partial_fit rgpr regressor": Case(rgpr(frozen), "targets", batches=(30, 30)),
    "swag classifier": Case(swag(rank=2), weights=True),
    "swag regressor": Case(swag(split, subset_of_weights="last_layer"), "targets"),
    "swag fixed": Case(swag(frozen, covariance_scale=0.5, learning_rate=0.01), "one_logit"),
    "duq": Case(duq(), weights=True),
    "duq frozen": Case(duq(frozen), validation=True),
    "ensemble classifier": Case(ensemble(ood_score="mutual_information"), weights=True),
    "ensemble regressor": Case(ensemble(), "targets", validation=True),
    "ensemble of laplace": Case(ensemble(laplace()), "one_target"),
    "ensemble over an instance": Case(ensemble(lambda case: case.net(module=MLP()))),
    "deep kernel classifier": Case(deep_kernel(), weights=True),
    "deep kernel regressor": Case(deep_kernel(frozen, kernel="matern"), "targets", validation=True),
    "residual gp classifier": Case(residual(), duplicates=True),
    "residual gp regressor": Case(residual(), "targets", weights=True),
    "residual gp dscs": Case(residual(split, kernel="dscs", residuals="training"), "one_target"),
    "residual gp ridge": Case(residual(given(Ridge()), cv=3), "one_target"),
    "residual gp sklearn kernel": Case(
        residual(trained(given(Ridge())), kernel=RBF() + DoubleSidedCubicSpline(), noise=0.5),
        "one_target",
        validation=True,
    ),
    **{
        f"detector {method}": Case(detector(laplace(), method=method))
        for method in ("auto", "knn", "mahalanobis", "neco", "model")
    },
    "detector 900 rows": Case(detector(point(partial(own, max_epochs=2))), n_rows=900),
    "detector regressor": Case(detector(point()), "targets", weights=True, duplicates=True),
    "detector frozen": Case(detector(trained(laplace())), validation=True),
    "detector pipeline": Case(detector(scaled(point()))),
    "detector duq": Case(detector(duq())),
    "detector dict": Case(detector(point(partial(own, module=Named))), form=named),
    "detector images": Case(detector(point(partial(own, module=convolutions))), form=images),
    "detector few references": Case(
        detector(None, max_reference_rows=20), form=compressed, with_y=False
    ),
}

CASES = PORTABLE | {
    "residual gp splitter": Case(
        residual(scaled(given(Ridge())), cv=KFold(3), kernel="matern"), "one_target", weights=True
    ),
    "residual gp forest": Case(
        residual(given(RandomForestRegressor(5)), cv=TimeSeriesSplit(3), n_inducing=8), "one_target"
    ),
    "laplace split weights": Case(laplace(split), "one_target", weights=True, duplicates=True),
    "detector no model": Case(detector(None), form=dated, with_y=False),
    "float32 laplace": Case(laplace(single), weights=True),
    "float32 laplace split": Case(laplace(single_split, **KRON), "targets"),
    "float32 rgpr frozen": Case(rgpr(single_frozen), "one_logit", validation=True),
    "float32 rgpr sparse": Case(rgpr(single_split), form=compressed),
    "float32 icla": Case(icla(single)),
    "float32 swag": Case(swag(single), "one_target"),
    "float32 deep kernel": Case(deep_kernel(single)),
    "float32 detector": Case(detector(single)),
    "default classifier": Case(rgpr(None), form=raw),
    "default regressor": Case(rgpr(None), "fanning", raw, n_rows=150),
    "default detector": Case(detector(None), "binary", raw),
    "builtin rgpr weights": Case(rgpr(builtin), form=raw, weights=True, duplicates=True),
    "builtin rgpr dated": Case(rgpr(builtin, outliers=permuted_columns), "targets", dated),
    "builtin rgpr validation": Case(rgpr(builtin), "binary", raw, validation=True),
    "builtin rgpr sparse": Case(rgpr(builtin), "one_target", compressed),
    "builtin heteroscedastic": Case(
        laplace(builtin, noise="heteroscedastic"), "fanning", raw, n_rows=150, weights=True
    ),
    "builtin frozen": Case(laplace(trained(builtin), **KRON), form=raw),
    "builtin partial_fit": Case(rgpr(trained(builtin)), "one_target", raw, batches=(60, 30)),
    "builtin icla": Case(icla(builtin), form=raw),
    "builtin map": Case(point(builtin), "targets", raw),
    "builtin swag": Case(swag(builtin), form=raw),
    "builtin penalties": Case(
        point(partial(builtin, optimizer=SAM, callbacks=[FisherPenalty(), ACET(n_steps=1)])),
        form=raw,
    ),
    "builtin duq": Case(duq(given(TabularNetClassifier(max_epochs=20, width=8))), form=raw),
    "builtin ensemble classifier": Case(ensemble(builtin), form=raw),
    "builtin ensemble regressor": Case(ensemble(builtin), "fanning", raw),
    "builtin deep kernel": Case(deep_kernel(builtin), "one_target", raw),
    "builtin residual gp classifier": Case(residual(builtin), form=raw),
    "builtin residual gp regressor": Case(
        residual(builtin, noise="heteroscedastic"), "fanning", raw
    ),
    "builtin detector": Case(detector(builtin), form=dated, weights=True),
    "builtin detector 900 rows": Case(
        detector(point(partial(builtin, max_epochs=5))), "one_target", raw, n_rows=900
    ),
    # In float64, but rounding alone moves its predictions by a hundredth.
    "residual gp duplicates": Case(residual(given(Ridge()), cv=3), "targets", duplicates=True),
    "svgp classifier": Case(svgp(), form=raw, weights=True),
    "svgp regressor": Case(svgp(kernel="rbf"), "targets", dated, validation=True),
    "rgpr over svgp": Case(rgpr(svgp()), "binary", raw),
}


def record(case):
    """Fit a case, and return its predictions and numeric attributes as one structured value."""
    results, X = {}, case.new_rows()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # So few rows draw advice.
        for position, model in enumerate(case.fitted()):
            said = {key: value for key, value in description(model).items() if is_numeric(value)}
            said["predictions"] = predictions(model, X)
            if hasattr(model, "predict_interval"):
                said["interval"] = model.predict_interval(X, 0.8)
            prefix = f"call {position + 1}: " if case.batches else ""
            results |= {prefix + key: value for key, value in said.items() if np.size(value)}
    fields = [(key, float, np.shape(value)) for key, value in results.items()]
    return np.array(tuple(results.values()), fields)


def worst_difference(new, old):
    """Return the largest relative difference from a recorded value, and that value's name."""

    def difference(key):
        if key not in new.dtype.names or new[key].shape != old[key].shape:
            return np.inf
        same = (new[key] == old[key]) | (np.isnan(new[key]) & np.isnan(old[key]))
        with np.errstate(invalid="ignore"):
            relative = np.abs(new[key] - old[key]) / (np.abs(old[key]) + FLOOR)
        return float(np.where(same, 0, np.where(np.isnan(relative), np.inf, relative)).max())

    return max((difference(key), key) for key in old.dtype.names)


def compare(path, substring):
    """Print each case's worst difference, the worst last. One that raises counts as infinite."""
    rows = []
    with np.load(path) as recorded:
        for name in (name for name in recorded if substring in name):
            try:
                rows.append((*worst_difference(record(CASES[name]), recorded[name]), name))
            except Exception as error:
                rows.append((np.inf, f"raises {error!r}", name))
    for size, where, name in sorted(rows):
        print(f"{size:8.1e}  {name:40}{where if size else ''}".rstrip())
    print(f"{sum(not row[0] for row in rows)} of {len(rows)} cases are identical.")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["write", "compare"])
    parser.add_argument("file")
    parser.add_argument("substring", nargs="?", default="", help="only cases with it in the name")
    parser.add_argument("--portable", action="store_true", help="write only those cases")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.action == "compare":
        compare(options.file, options.substring)
    else:
        cases = PORTABLE if options.portable else CASES
        names = [name for name in cases if options.substring in name]
        np.savez_compressed(options.file, **{name: record(cases[name]) for name in names})


if __name__ == "__main__":
    main()
