"""Save one small model of each estimator in the present format: ``python -m tests.saved.make``."""

import gzip
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge
from skorch import NeuralNetClassifier
from torch import nn

import sklaplace as sl
from sklaplace._saving.state import FORMAT_VERSION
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
    """One of each estimator at least. Those over raw rows hold an encoder and a built-in net."""
    softmax = NeuralNetClassifier(with_softmax, train_split=None, **QUICK)
    regression = make_net("targets")
    return {
        "laplace_classifier": sl.LaplaceClassifier(softmax, hessian_structure="diag", link="mc"),
        "laplace_regressor": sl.LaplaceRegressor(
            regression, subset_of_weights="last_layer", noise="heteroscedastic"
        ),
        "icla_classifier": sl.ICLAClassifier(make_net()),
        "deep_kernel_classifier": sl.DeepKernelClassifier(make_net(), n_inducing=8, max_iter=5),
        "residual_gp_regressor": sl.ResidualGPRegressor(
            regression, kernel=DoubleSidedCubicSpline()
        ),
        "svgp_regressor_raw": sl.SVGPRegressor(n_inducing=8, max_iter=5),
        "residual_gp_over_a_regressor": sl.ResidualGPRegressor(Ridge()),
        "swag_classifier": sl.SWAGClassifier(
            make_net(optimizer=SAM, callbacks=[FisherPenalty()]), n_iterates=3
        ),
        "duq_classifier_raw": sl.DUQClassifier(TabularNetClassifier(max_epochs=20, width=8)),
        "ensemble_classifier": sl.DeepEnsembleClassifier(make_net(), n_estimators=2),
        "ensemble_regressor_raw": sl.DeepEnsembleRegressor(quick_builtin(False), n_estimators=2),
        "rgpr_classifier_raw": sl.RGPRClassifier(quick_builtin(True)),
        "rgpr_regressor_raw": sl.RGPRRegressor(
            sl.LaplaceRegressor(
                quick_builtin(False), hessian_structure="kron", noise="heteroscedastic"
            )
        ),
        "map_classifier": sl.MAPClassifier(make_net()),
        "map_regressor": sl.MAPRegressor(regression),
        "swag_regressor": sl.SWAGRegressor(regression, n_iterates=3),
        "svgp_classifier_raw": sl.SVGPClassifier(n_inducing=8, max_iter=5),
        "deep_kernel_regressor": sl.DeepKernelRegressor(regression, n_inducing=8, max_iter=5),
        "residual_gp_classifier": sl.ResidualGPClassifier(make_net(), n_inducing=8),
        "novelty_raw": sl.NoveltyDetector(quick_builtin(True), false_alarm_rate=0.2),
        **{
            f"novelty_{method}": sl.NoveltyDetector(make_net(), method=method, false_alarm_rate=0.2)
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
