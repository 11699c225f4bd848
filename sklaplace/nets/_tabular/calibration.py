"""From the members' held-out errors to the errors to expect of the finished regressor."""

import numpy as np
import torch

from sklaplace.nets._tabular.noise import NoiseHead, bounded
from sklaplace.nets._tabular.training import TrainedMembers

# The share of a member's excess squared error that averaging and the remaining rows remove.
_REDUCIBLE = 1 / 3


@torch.no_grad()
def calibrate(
    trained: TrainedMembers, targets: np.ndarray, weights: np.ndarray
) -> tuple[tuple[np.ndarray, np.ndarray] | None, np.ndarray | None, NoiseHead | None]:
    """Return out-of-fold predictions, their log noise variances, and a noise head to match.

    All three are ``None`` if no rows were held out.
    """
    if trained.out_of_fold is None:
        return None, None, None
    rows, held_out, trained_on, final, average = trained.out_of_fold
    targets, weights, k = targets[rows], weights[rows] / weights[rows].max(), targets.shape[1]

    def mean(values: np.ndarray) -> np.ndarray:
        return np.average(values, axis=0, weights=weights) + 1e-12

    def log_variance(outputs: np.ndarray) -> np.ndarray:
        return bounded(torch.from_numpy(outputs[:, k:])).numpy()

    # The finished network errs less than a lone member: by what it gains on training rows, and by
    # part of the error that is not noise. The noise variance lies near the geometric mean of the
    # training and the held-out error.
    unseen, seen, finished = (
        mean((outputs[:, :k] - targets) ** 2) for outputs in (held_out, trained_on, average)
    )
    excess = 1 - np.sqrt(seen / unseen).clip(max=1)
    remaining = 1 - (seen - finished) / unseen - _REDUCIBLE * excess
    errors = (held_out[:, :k] - targets) * np.sqrt(remaining.clip(0.25, 1))
    # Heads learn from training errors, so their level is too low, and it moves in the refit.
    offset = np.log(mean(errors**2 / np.exp(log_variance(held_out))))
    drift = mean(log_variance(final) - log_variance(trained_on))
    shift = trained.spare_head[0].new_tensor(offset - drift)
    head = NoiseHead(trained.module, trained.spare_head, shift).eval()
    return (rows, targets + errors), log_variance(held_out) + offset, head
