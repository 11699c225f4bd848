"""The steps of torch's Adam, on all of a group's tensors at once.

On a small network, calling each operation for each tensor takes longer than the arithmetic.
"""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

#: Beyond this many weights nothing is gained, and the buffers would cost memory.
_MOST_WEIGHTS = 2**19
_STATE = ("step", "exp_avg", "exp_avg_sq")
_VARIANTS = ("amsgrad", "maximize", "foreach", "fused", "capturable", "differentiable")


class JoinedAdam:
    """Steps an optimizer, whose state stays up to date and may be changed between steps."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._groups: list[_Group] | None = None
        self._n_steps = 0
        self._hooked = Optimizer.profile_hook_step(self._step)

    @staticmethod
    def serves(optimizer: Any) -> bool:
        """Tell whether this is a small, plain Adam on a CPU, whose results we would match."""
        if type(optimizer) not in (Adam, AdamW):
            return False
        if "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched"):
            return False
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        dtypes = {weight.dtype for weight in weights}
        return (
            dtypes in ({torch.float32}, {torch.float64})
            and all(type(w) is torch.nn.Parameter and w.is_cpu for w in weights)
            and all(w.is_contiguous() for w in weights)
            and sum(w.numel() for w in weights if w.requires_grad) <= _MOST_WEIGHTS
            and _rounds_as_torch_does(dtypes.pop())
        )

    def step(self, closure: Callable[[], Any] | None) -> None:
        """Take a step. The first is torch's own, which makes the state and tells any scheduler."""
        self._n_steps += 1
        if self._n_steps == 1:
            self._optimizer.step(closure)
        else:
            self._hooked(self._optimizer, closure)

    def release(self) -> None:
        """Give each tensor of the state its own memory again."""
        for group in self._groups or ():
            group.release()

    def _step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> None:
        if closure is not None:
            with torch.enable_grad():
                closure()
        with torch.no_grad():
            if self._groups is None:
                self._groups = [_Group(optimizer, group) for group in optimizer.param_groups]
            if len(self._groups) == len(optimizer.param_groups) and all(
                map(_Group.matches, self._groups, optimizer.param_groups)
            ):
                for group, settings in zip(self._groups, optimizer.param_groups, strict=True):
                    group.update(settings)
            else:  # Without its wrappers, as the hooks are running already.
                inspect.unwrap(type(optimizer).step)(optimizer)


class _Group:
    """The weights of one group that have gradients, with their state as views of flat tensors."""

    def __init__(self, optimizer: Optimizer, settings: dict[str, Any]) -> None:
        self._optimizer = optimizer
        self._weights = [w for w in _with_gradients(settings) if optimizer.state.get(w)]
        self._views: list[tuple[Tensor, str, Tensor]] = []
        if not self._weights:
            return
        self._counts, self._mean, self._square = map(self._join, _STATE)
        self._gradient, self._scale = torch.empty_like(self._mean), torch.empty_like(self._mean)
        self._gradients, self._means, self._scales = (
            _split(flat, self._weights) for flat in (self._gradient, self._mean, self._scale)
        )

    def _join(self, name: str) -> Tensor:
        parts = [self._optimizer.state[weight][name] for weight in self._weights]
        flat = torch.cat([part.reshape(-1) for part in parts])
        for weight, view in zip(self._weights, _split(flat, parts), strict=True):
            self._optimizer.state[weight][name] = view
            self._views.append((weight, name, view))
        return flat

    def matches(self, settings: dict[str, Any]) -> bool:
        """Tell whether ``update`` would do what torch does. A callback may have changed that."""
        weights, state = _with_gradients(settings), self._optimizer.state
        return (
            len(weights) == len(self._weights)
            and all(map(operator.is_, weights, self._weights))
            and not any(map(settings.get, _VARIANTS))
            and all(isinstance(value, float) for value in (settings["lr"], *settings["betas"]))
            and all(state[weight].get(name) is view for weight, name, view in self._views)
            and (not weights or len(set(self._counts.tolist())) == 1)
        )

    def update(self, settings: dict[str, Any]) -> None:
        if not self._weights:
            return
        rate, (beta1, beta2), decay = settings["lr"], settings["betas"], settings["weight_decay"]
        decoupled = settings.get("decoupled_weight_decay", type(self._optimizer) is AdamW)
        for weight, gradient in zip(self._weights, self._gradients, strict=True):
            gradient.copy_(weight.grad)  # type: ignore[arg-type]
            if decay and decoupled:
                weight.mul_(1 - rate * decay)
            elif decay:
                gradient.add_(weight, alpha=decay)
        count = self._counts.add_(1).tolist()[0]
        self._mean.lerp_(self._gradient, 1 - beta1)
        self._square.mul_(beta2).addcmul_(self._gradient, self._gradient, value=1 - beta2)
        torch.sqrt(self._square, out=self._scale)
        self._scale.div_((1 - beta2**count) ** 0.5).add_(settings["eps"])
        for weight, mean, scale in zip(self._weights, self._means, self._scales, strict=True):
            weight.addcdiv_(mean, scale, value=-rate / (1 - beta1**count))

    def release(self) -> None:
        for weight, name, _ in self._views:
            if name in (state := self._optimizer.state.get(weight, {})):
                state[name] = state[name].clone()


def _with_gradients(settings: dict[str, Any]) -> list[Tensor]:
    return [weight for weight in settings["params"] if weight.grad is not None]


def _split(flat: Tensor, like: list[Tensor]) -> list[Tensor]:
    parts = flat.split([tensor.numel() for tensor in like])
    return [part.view_as(tensor) for part, tensor in zip(parts, like, strict=True)]


@functools.cache
def _rounds_as_torch_does(dtype: torch.dtype) -> bool:
    """Try both ways: a build of torch may round the end of a tensor unlike its middle."""
    values = torch.arange(1, 257, dtype=dtype, device="cpu")
    results = []
    for joined in (False, True):
        weights = [part.clone() for part in values.cos().split([3, 5, 7] * 12 + [76])]
        optimizer = Adam(weights, lr=0.3, betas=(0.7, 0.8), weight_decay=0.1)
        for step in range(1, 4):
            for weight, part in zip(weights, _split((step * values).sin(), weights), strict=True):
                weight.grad = part
            with torch.no_grad():
                if joined and step > 1:
                    _Group(optimizer, optimizer.param_groups[0]).update(optimizer.param_groups[0])
                else:
                    inspect.unwrap(Adam.step)(optimizer)
        moments = [optimizer.state[weight][name] for weight in weights for name in _STATE[1:]]
        results.append(torch.cat(weights + moments))
    return torch.equal(*results)
