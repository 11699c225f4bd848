"""Save one small model of each estimator in the present format: ``python -m tests.saved.make``."""

import gzip
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge
from skorch import NeuralNetClassifier
from torch import nn

from sklaplace import (
    DeepEnsembleClassifier,
    DeepEnsembleRegressor,
    DeepKernelClassifier,
    DUQClassifier,
    ICLAClassifier,
    LaplaceClassifier,
    LaplaceRegressor,
    NoveltyDetector,
    ResidualGPRegressor,
    RGPRClassifier,
    RGPRRegressor,
    SVGPRegressor,
    SWAGClassifier,
)
from sklaplace._bridge.saving import FORMAT_VERSION
from sklaplace.kernels import DoubleSidedCubicSpline
from sklaplace.nets import SAM, FisherPenalty, TabularNetClassifier
from tests.support import MLP, QUICK, everything, make_data, make_net, quick_builtin


def rows(raw, seed):
    X = make_data(n=40, seed=seed)[0]
    if not raw:
        return X
    frame = pd.DataFrame(X, columns=list("abcd"))
    return frame.assign(b=np.where(X[:, 1] > 1, np.nan, X[:, 1]), d=np.where(X[:, 3] > 0, "u", "v"))


def models():
    """Between them, these hold every class that a fitted estimator can."""
    softmax = NeuralNetClassifier(with_softmax, train_split=None, **QUICK)
    regression = make_net("targets")
    return {
        "laplace_classifier": LaplaceClassifier(softmax, hessian_structure="diag", link="mc"),
        "laplace_regressor": LaplaceRegressor(
            regression, subset_of_weights="last_layer", noise="heteroscedastic"
        ),
        "icla_classifier": ICLAClassifier(make_net()),
        "deep_kernel_classifier": DeepKernelClassifier(make_net(), n_inducing=8, max_iter=5),
        "residual_gp_regressor": ResidualGPRegressor(regression, kernel=DoubleSidedCubicSpline()),
        "svgp_regressor_raw": SVGPRegressor(n_inducing=8, max_iter=5),
        "residual_gp_over_a_regressor": ResidualGPRegressor(Ridge()),
        "swag_classifier": SWAGClassifier(
            make_net(optimizer=SAM, callbacks=[FisherPenalty()]), n_iterates=3
        ),
        "duq_classifier_raw": DUQClassifier(TabularNetClassifier(max_epochs=20, width=8)),
        "ensemble_classifier": DeepEnsembleClassifier(make_net(), n_estimators=2),
        "ensemble_regressor_raw": DeepEnsembleRegressor(quick_builtin(False), n_estimators=2),
        "rgpr_classifier_raw": RGPRClassifier(quick_builtin(True)),
        "rgpr_regressor_raw": RGPRRegressor(
            LaplaceRegressor(
                quick_builtin(False), hessian_structure="kron", noise="heteroscedastic"
            )
        ),
        "novelty_raw": NoveltyDetector(quick_builtin(True), false_alarm_rate=0.2),
        **{
            f"novelty_{method}": NoveltyDetector(make_net(), method=method, false_alarm_rate=0.2)
            for method in ("knn", "mahalanobis", "neco")
        },
    }


def with_softmax():
    return nn.Sequential(MLP(), nn.LayerNorm(3).double(), nn.Softmax(dim=1))


def main():
    folder = Path(__file__).parent / f"format{FORMAT_VERSION}"
    folder.mkdir()
    for name, model in models().items():
        raw, y = (
            name.endswith("raw"),
            make_data("targets" if "regr" in name else "multiclass", 40)[1],
        )
        model.fit(rows(raw, 0), y)
        (folder / f"{name}.pickle.gz").write_bytes(gzip.compress(pickle.dumps(model), mtime=0))
        np.savetxt(folder / f"{name}.txt", everything(model, rows(raw, 1)[:4]))


if __name__ == "__main__":
    from tests.saved import make  # So that pickles name this module, and not __main__.

    make.main()
