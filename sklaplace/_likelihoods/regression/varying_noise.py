"""Fit how regression noise varies with the input."""

from dataclasses import replace

import torch
from torch import Tensor

from sklaplace._data.splits import folds_by_content
from sklaplace._likelihoods.held_out import HeldOut
from sklaplace._likelihoods.regression.noise import LogLinear, Noise, NoiseFeatures
from sklaplace._likelihoods.regression.normal import Normal
from sklaplace._network.network import Network

_N_FOLDS = 5
_PENALTIES = (10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001)
_MAX_FEATURES = 32


def fit_varying_noise(
    network: Network, source: NoiseFeatures, sample: HeldOut, constant: Noise, *, force: bool
) -> tuple[Noise, Normal] | None:
    """Fit how the squared held-out errors, whose mean is ``constant``, vary with the input.

    It is a ridge-penalised gamma regression, with the penalty chosen by cross-validation.

    Returns
    -------
    The noise, and its cross-validated variances on the sample, which are safe to tune on. Unless
    ``force`` is set, ``None`` where no target clearly gains over constant noise.
    """
    examples = sample.examples
    features = sample.log_variance
    if features is None:
        features = source.at(network, examples.rows)
    weights = examples.weights / examples.weights.sum()
    centre = weights @ features
    basis = _leading_directions(features - centre, weights, network.n_outputs)
    design = (features - centre) @ basis

    if examples.holdout is None:
        folds = folds_by_content(examples.rows, _N_FOLDS)
    else:
        folds = torch.tensor(examples.holdout.blocks(_N_FOLDS), device=weights.device)
    held_out = folds == torch.arange(_N_FOLDS, device=folds.device)[:, None]
    fold_weights = torch.cat([weights * ~held_out, weights[None]])  # The last fit has every row.
    normal = constant.of_held_out(network, sample)
    errors = normal.misfit(sample.outputs, examples.targets).clamp_min(1e-6)
    count = float(examples.weights.sum())

    columns = []
    for error in errors.T:
        coefficients = _gamma_ridge(design, error, fold_weights)
        logs = coefficients[..., :-1] @ design.T + coefficients[..., -1:]
        seen = (fold_weights > 0) | ~(fold_weights > 0).any(1, keepdim=True)
        low = logs.where(seen, torch.inf).amin(2, keepdim=True)
        high = logs.where(seen, -torch.inf).amax(2, keepdim=True)
        crossed = (logs.clamp(low, high)[:, :-1] * held_out).sum(1)
        gains = 0.5 * (error - error * (-crossed).exp() - crossed)
        best = int((gains @ weights).argmax())
        gain = gains[best] @ weights
        standard_error = ((gains[best] - gain).square() @ weights / count).sqrt()
        # A trained head is one feature, and can hardly be overfitted.
        keep = force or bool(gain > 2 * (source.head is None) * standard_error + 1e-9)
        fitted = (coefficients[best, -1], low[best, -1, 0], high[best, -1, 0], crossed[best])
        columns.append([value * keep for value in fitted])
    coefficients, low, high, crossed = (torch.stack(c, -1) for c in zip(*columns, strict=True))
    if not force and not bool(coefficients.any()):
        return None
    slope = basis @ coefficients[:-1]
    shape = LogLinear(source, slope, coefficients[-1] - centre @ slope, low, high)
    return replace(constant, shape=shape), replace(normal, variance=normal.variance * crossed.exp())


def _leading_directions(centred: Tensor, weights: Tensor, n_outputs: int) -> Tensor:
    """Return a map from features to the outputs and the hidden units' principal components.

    Each of the two groups has total variance 1 or near it.
    """
    deviation = (weights @ centred.square()).sqrt()
    scale = torch.where(deviation > 1e-9 * deviation.max(), 1 / deviation, 0)
    outputs = torch.diag(scale[-n_outputs:])
    hidden = centred[:, :-n_outputs] * weights.sqrt()[:, None]
    if not hidden.shape[1]:
        return outputs
    _, values, directions = torch.linalg.svd(hidden, full_matrices=False)
    norm = values.norm()
    leading = directions[:_MAX_FEATURES].T * torch.where(norm > 0, 2 / norm, 0)
    return torch.block_diag(leading, outputs)


def _gamma_ridge(design: Tensor, error: Tensor, fold_weights: Tensor) -> Tensor:
    """Minimise Σ w (error·e^−η + η) + penalty‖slope‖²/2, where η = design @ slope + intercept.

    Returns ``(penalties, folds, features + 1)``, the intercept last.
    """
    design = torch.cat([design, design.new_ones((len(design), 1))], 1)
    mask = design.new_ones(design.shape[1])
    mask[-1] = 0
    coefficients, results = design.new_zeros((len(fold_weights), design.shape[1])), []
    for penalty in _PENALTIES:  # Each starts from the one before.
        ridge = penalty * mask + 1e-9
        for _ in range(30):
            ratio = fold_weights * error * (-coefficients @ design.T).exp()
            gradient = (fold_weights - ratio) @ design + ridge * coefficients
            hessian = (design.T * ratio[:, None]) @ design + torch.diag(ridge)
            step = torch.linalg.solve(hessian, gradient)
            # Newton's method is safe for this loss while no η moves by much more than 1.
            reach = (step @ design.T).abs().amax(1, keepdim=True)
            coefficients = coefficients - step / reach.clamp_min(1)
            if float(reach.max()) < 1e-2:
                break
        results.append(coefficients)
    return torch.stack(results)
