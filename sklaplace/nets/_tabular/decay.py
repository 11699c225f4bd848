"""Weight decay that follows the gap between held-out and training rows."""

import torch
from torch import Tensor

from sklaplace.nets._tabular.embedding import COARSE, FINE, PLAIN, SPIKE
from sklaplace.nets._tabular.layers import BIAS, GATE
from sklaplace.nets._tabular.members import Members

_START, _LEAST, _MOST = 3.0, 0.1, 300.0
_BIAS_PRECISION = 0.3
_GATE_SHARE = 0.5
_MANY_INPUTS = 20


class WeightDecay:
    """A prior precision for each kind of weight, re-estimated in training.

    The evidence is largest at λ = γ / ‖θ‖², where γ counts the weights that the data determine.
    In a linear model with n rows, n θ·(held-out gradient − training gradient) has expectation γ,
    the gradients being those of the mean loss. That takes one backward pass and no curvature,
    and it measures the overfitting that there is, whatever else regularises the network.

    Parameters
    ----------
    members : Members
        The networks, which share the precisions.
    n_rows : int
        The number of rows in the table, copies aside.
    factor : float
        Multiplies the evidence's precisions.

    Attributes
    ----------
    precision : Tensor of shape (4,)
        λ for the plain weights, and for those of the coarse waves, the fine ones and the spikes.
    strength : Tensor of shape (p,)
        Times the parameters, this is the penalty's gradient, on the scale of a mean loss.
    """

    def __init__(self, members: Members, n_rows: int, factor: float) -> None:
        self._members, self._n_rows, self._factor = members, n_rows, factor
        kinds = PLAIN, COARSE, FINE, SPIKE
        self._groups = torch.stack([members.kind == kind for kind in kinds]).float()
        # A network that interpolates shows no gap. With many inputs that comes easily, so their
        # gates are always under some pressure.
        self._least_gate = min((members.first.n_live / _MANY_INPUTS) ** 2, 10.0)
        self._determined = self._groups.new_zeros(len(kinds))
        self._set(self._groups.new_full((len(kinds),), _START))

    def update(self, gap_gradient: Tensor) -> None:
        """Take a damped step, given the gradient of mean held-out less mean training loss."""
        theta = self._members.parameters
        self._determined.lerp_(self._n_rows * (self._groups @ (gap_gradient * theta)), 0.5)
        norm = self._groups @ theta.square() / self._members.n_members
        target = self._factor * (self._determined.clamp_min(0) + 1) / (norm + 1e-3)
        change = (target.clamp(_LEAST, _MOST) / self.precision).clamp(0.3, 3) ** 0.3
        self._set(self.precision * change)

    def _set(self, precision: Tensor) -> None:
        self.precision = precision
        gate = (_GATE_SHARE * precision[PLAIN]).clamp_min(self._least_gate)
        strength = precision @ self._groups
        strength += gate * (self._members.kind == GATE)
        strength += (self._members.kind == BIAS).float() * _BIAS_PRECISION
        self.strength = strength / self._n_rows
