"""Check a fitted estimator: its calibration, drift in its rows, its embeddings and its curvature.

These functions reach through whatever :func:`sklaplace.unwrap` does, and take rows as the whole
model does.
"""

from functools import reduce
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.utils.validation import check_is_fitted
from skorch import NeuralNet

from sklaplace._base.estimator import GaussianEstimator
from sklaplace._checks import check_option
from sklaplace._data.fit_data import FitData, check_labels
from sklaplace._data.pairing import paired
from sklaplace._data.partitions import computed
from sklaplace._data.tensors import sums_by
from sklaplace._methods.duq.estimator import DUQClassifier
from sklaplace._methods.laplace.approximation import Approximation, choose
from sklaplace._methods.laplace.curvature import Curvature
from sklaplace._methods.laplace.posterior import LaplacePosterior
from sklaplace._methods.laplace.structures import STRUCTURES
from sklaplace._methods.laplace.subsets import check_subset
from sklaplace._network.layers import last_layers
from sklaplace._network.output_curvature import CurvatureKind
from sklaplace._network.recording import INPUT_SUFFIX
from sklaplace._reports.calibration import calibration_report
from sklaplace._reports.drift import drift_report
from sklaplace._unwrap import final_step, thaw, unwrap

__all__ = [
    "calibration_report",
    "curvature_spectrum",
    "drift_report",
    "mean_class_cosine_similarity",
]


def mean_class_cosine_similarity(model: Any, X: Any, y: Any) -> float:
    """Return the mean cosine similarity between the embeddings of different classes.

    A row's embedding is what the network's last layer receives. The similarity is averaged over
    all pairs of rows from two classes, and then over all pairs of classes, so each class counts
    alike. The lower it is, the better the classes are separated. An embedding of zeros has
    similarity 0 to any other.

    Parameters
    ----------
    model : estimator
        A fitted sklaplace estimator that holds one network, or a pipeline or search that ends in
        one.
    X : array-like or data frame
        Rows, as ``model.predict`` takes them.
    y : array-like of shape (n_samples,)
        Their labels, of at least two classes. The model need not have seen these classes.

    Returns
    -------
    similarity : float
        From −1 to 1.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklaplace import ICLAClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> mean_class_cosine_similarity(ICLAClassifier().fit(X, y), X, y) < 0.5
    True
    """
    X, y = map(computed, paired(X, y))
    estimator, X = unwrap(model, X)
    if isinstance(estimator, DUQClassifier):
        check_is_fitted(estimator)
    else:
        estimator = _holder(estimator)
    rows, network = estimator._model.trained.encode(X), estimator._model.trained.network
    _, codes, counts = np.unique(check_labels(y, "y"), return_inverse=True, return_counts=True)
    if len(codes) != len(rows):
        raise ValueError(f"X has {len(rows)} rows, but y has {len(codes)}.")
    if len(counts) < 2:
        raise ValueError("y has one class. A similarity between classes needs at least two.")

    with estimator._working():
        layer_names = [name + INPUT_SUFFIX for name in last_layers(network, rows.sample())]

        def sum_by_class(part: slice, x: torch.Tensor) -> torch.Tensor:
            embeddings = torch.cat(network.activations(x, layer_names)[1], 1)
            rows.require_finite(embeddings, part)
            index = torch.tensor(codes[part], device=x.device)
            return sums_by(index, F.normalize(embeddings, eps=1e-300), len(counts))

        sums = reduce(torch.add, rows.map(sum_by_class, 2 * network.memory_per_row))
    # A mean of inner products is the inner product of the means.
    means = sums.cpu().numpy() / counts[:, None]
    between = np.square(means.sum(0)).sum() - np.square(means).sum()
    return float(np.clip(between / (len(means) * (len(means) - 1)), -1, 1))


def curvature_spectrum(
    model: Any,
    X: Any = None,
    y: Any = None,
    *,
    sample_weight: Any = None,
    subset_of_weights: str | list[str] | None = None,
    hessian_structure: str | None = None,
    curvature: str | None = None,
) -> np.ndarray:
    """Return the eigenvalues of the loss's curvature, without the prior's.

    Without rows, they are those that a Laplace estimator keeps, or RGPR's Laplace base. ICLA, MAP
    and SWAG keep none: give them rows, usually the training rows, and the curvature of their
    network is computed on those. The model is not changed.

    The curvature is a sum over the rows, and a regressor's is under its fitted noise. The data
    determine the directions whose eigenvalue is above ``prior_precision_``; ICLA assumes that there
    are none.

    Parameters
    ----------
    model : estimator
        A fitted Gaussian estimator that holds a network, or a pipeline or search that ends in one.
    X, y : array-like, default=None
        Rows, as ``model.predict`` takes them, and their labels or targets.
    sample_weight : array-like of shape (n_samples,), default=None
        How many rows each row counts as.
    subset_of_weights, hessian_structure, curvature : default=None
        As for :class:`~sklaplace.LaplaceClassifier`; they need rows. ``None`` is a Laplace
        estimator's own setting, and otherwise ``"last_layer"``, ``"auto"`` and ``"ggn"``, which is
        the Fisher matrix. Under ``"kron"`` and ``"diag"``, the eigenvalues are the approximation's.

    Returns
    -------
    eigenvalues : ndarray of shape (n_weights,)
        From the largest down, zeros included.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklaplace import ICLAClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> spectrum = curvature_spectrum(ICLAClassifier().fit(X, y), X, y)
    >>> bool(spectrum[:10].sum() > 0.9 * spectrum.sum())
    True
    """
    if (X is None) != (y is None):
        raise ValueError("X and y go together: pass both, or neither.")
    estimator, X = (final_step(model), None) if X is None else unwrap(model, X)
    estimator = _holder(estimator)
    posterior = estimator._model.posterior
    keeps = isinstance(posterior, LaplacePosterior)
    if X is None:
        options = sample_weight, subset_of_weights, hessian_structure, curvature
        if not keeps:
            raise ValueError(
                f"{type(estimator).__name__} keeps no curvature. Pass X and y, usually the "
                "training rows, to compute it."
            )
        if any(option is not None for option in options):
            raise ValueError("Weights and settings need X and y, to compute the curvature anew.")
        return _spectrum(posterior.curvature) / posterior.at.scale(posterior.curvature)

    default = posterior.approximation if keeps else Approximation("last_layer", "auto", "ggn")
    own = default.subset, default.structure, default.kind
    given = subset_of_weights, hessian_structure, curvature
    subset, structure, kind = (b if a is None else a for a, b in zip(given, own, strict=True))
    names = check_subset(subset)
    check_option("hessian_structure", structure, ("auto", *STRUCTURES))
    check_option("curvature", kind, ("ggn", "ef"))
    with estimator._working():
        context = estimator._context_for(FitData.checked(estimator, X, y, sample_weight))
        approximation = choose(context, names, str(structure), cast(CurvatureKind, kind))
        return _spectrum(approximation.compute(context, estimator._model.likelihood))


def _spectrum(curvature: Curvature) -> np.ndarray:
    size = curvature.structure.layout.size
    values = np.sort(curvature.structure.eigenvalues.cpu().numpy())[::-1][:size]
    return np.pad(values, (0, size - len(values)))


def _holder(estimator: Any) -> Any:
    """Return the fitted Gaussian estimator that holds the network: for RGPR, its base."""
    name = type(estimator).__name__
    if hasattr(estimator, "estimators_"):
        raise TypeError(f"{name} holds several models. Pass one of its estimators_.")
    if not isinstance(estimator, GaussianEstimator):
        raise TypeError(
            f"{name} is not one of sklaplace's Gaussian estimators. To look at a trained skorch "
            "net, fit MAPClassifier(FrozenEstimator(net)) or MAPRegressor(FrozenEstimator(net))."
        )
    check_is_fitted(estimator)
    if not isinstance(getattr(estimator, "net_", None), NeuralNet):
        raise TypeError(f"{name} holds no network.")
    while isinstance(base := thaw(estimator.estimator_), GaussianEstimator):
        estimator = base
    return estimator
