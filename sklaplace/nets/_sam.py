"""Sharpness-aware minimisation."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import LBFGS, SGD, Optimizer

from sklaplace._checks import check_positive, is_auto
from sklaplace.nets._buffers import finding_layers, keeping_buffers


class SAM(Optimizer):
    """Sharpness-aware minimisation: step with the gradient at the worst weights nearby.

    With g the gradient at the weights w, ``base`` is given the gradient at w + ρ g / ‖g‖. The
    adaptive form goes to w + ρ w² g / ‖w g‖, with products by element, so that rescaling a layer
    changes nothing. The second pass has the first one's dropout, and leaves buffers such as batch
    norm's statistics as the first left them.

    Parameters
    ----------
    params : iterable
        The weights, or groups of them. A group may have its own ``rho`` and ``adaptive``.
    base : optimizer class, default=torch.optim.SGD
        What takes the step.
    rho : float or "auto", default="auto"
        The radius ρ. ``"auto"`` is 0.05, or 0.5 if ``adaptive``.
    adaptive : bool, default=False
        Whether the radius is relative to the size of each weight.
    **options
        Passed to ``base``: ``lr``, ``momentum``, ``weight_decay`` and so on.

    Examples
    --------
    >>> import torch
    >>> from sklaplace.nets import SAM
    >>> w = torch.ones(1, requires_grad=True)
    >>> loss = SAM([w], rho=0.5, lr=0.25).step(lambda: (w**2 / 2).sum().backward())
    >>> w.item()  # The slope is 1.5 at w + ρ.
    0.625
    """

    #: The layers with buffers. An optimizer is not told of them, so the first pass finds them.
    _stateful: list[nn.Module] | None = None

    def __init__(
        self,
        params: Any,
        *,
        base: Callable[..., Optimizer] = SGD,
        rho: float | str = "auto",
        adaptive: bool = False,
        **options: Any,
    ) -> None:
        resolve_rho(rho, adaptive)
        if not callable(base):
            raise ValueError(f"base must be an optimizer class, such as Adam; got {base!r}.")
        self._base = base(params, **options)
        if isinstance(self._base, LBFGS) or "rho" in self._base.defaults:
            raise ValueError(
                f"SAM cannot work over {type(self._base).__name__}, which takes its own passes or "
                "has its own rho. Use another base, such as SGD or Adam."
            )
        defaults = {**self._base.defaults, "rho": rho, "adaptive": adaptive}
        super().__init__(self._base.param_groups, defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, and return the loss at its start.

        Parameters
        ----------
        closure : callable
            Computes the batch's loss and its gradients. skorch passes one.
        """
        if closure is None:
            raise ValueError("SAM takes two passes: call step(closure), as skorch does.")
        weights = [weight for group in self.param_groups for weight in group["params"]]
        with replayable(weights):
            loss = self._first_pass(closure)
        weights = [weight for weight in weights if weight.grad is not None]
        starts = [weight.clone() for weight in weights]
        try:
            self._climb()
            with keeping_buffers(self._stateful or ()):
                self._pass(closure)
        finally:
            for weight, start in zip(weights, starts, strict=True):
                weight.copy_(start)
        # load_state_dict replaces these two, so they are shared with the base again.
        self._base.param_groups, self._base.state = self.param_groups, self.state
        self._base.step()
        return loss

    def _pass(self, closure: Callable[[], Any]) -> Any:
        self.zero_grad()
        with torch.enable_grad():
            return closure()

    def _first_pass(self, closure: Callable[[], Any]) -> Any:
        if self._stateful is not None:
            return self._pass(closure)
        with finding_layers() as layers:
            loss = self._pass(closure)
        self._stateful = [layer for layer in layers if list(layer.buffers(recurse=False))]
        return loss

    def _climb(self) -> None:
        moves, lengths = [], []
        for group in self.param_groups:
            rho = resolve_rho(group["rho"], group["adaptive"])
            for weight in group["params"]:
                if weight.grad is not None:
                    scaled, direction = ascent(weight, weight.grad.to_dense(), group["adaptive"])
                    lengths.append(scaled.norm())
                    moves.append((weight, direction, rho))
        if moves:
            length = torch.stack(lengths).norm()
            length = length.clamp_min(torch.finfo(length.dtype).tiny)
            for weight, direction, rho in moves:
                weight.addcdiv_(direction, length, value=rho)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_base": self._base}


def resolve_rho(rho: Any, adaptive: Any) -> float:
    """Check SAM's settings, and return its radius."""
    if not isinstance(adaptive, bool | np.bool_):
        raise ValueError(f"adaptive must be True or False; got {adaptive!r}.")
    if is_auto(rho):
        return 0.5 if adaptive else 0.05
    return check_positive("rho, unless 'auto',", rho, zero=True)


def ascent(weights: Tensor, gradient: Tensor, adaptive: bool) -> tuple[Tensor, Tensor]:
    """Return the vector whose norm divides SAM's move, and the move's direction."""
    if not adaptive:
        return gradient, gradient
    scaled = weights * gradient
    return scaled, weights * scaled


def replayable(weights: Iterable[Tensor]) -> AbstractContextManager[Any]:
    """Return a context after which torch draws the same random numbers again."""
    return torch.random.fork_rng(sorted({w.device.index for w in weights if w.is_cuda}))
