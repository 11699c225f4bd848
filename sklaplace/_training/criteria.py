"""What a user's criterion says that the outputs mean.

A loss may be wrapped, compiled or written by hand, so its type says little. The net's own
``get_loss`` is tried on a few rows instead.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Literal
from warnings import catch_warnings

import numpy as np
import torch
from skorch import NeuralNet
from skorch.history import History
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sklaplace._likelihoods.links import log_softmax
from sklaplace._network.network import Network
from sklaplace._network.recording import first_tensor

#: What a regressor's outputs are. A rate is a mean that was trained under Poisson's loss.
Meaning = Literal["mean", "rate", "log rate"]

#: What each of torch's losses must be given, if it is to teach the probabilities of classes.
_TAKES = {
    "cross_entropy": ("logits", "log-probabilities"),
    "nll_loss": ("log-probabilities",),
    "kl_div": ("log-probabilities",),
    "binary_cross_entropy_with_logits": ("one logit",),
    "soft_margin_loss": ("one logit",),
    **dict.fromkeys(
        ("binary_cross_entropy", "mse_loss", "huber_loss", "smooth_l1_loss"), ("probabilities",)
    ),
}
_OF_THE_ERROR = (nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss)
#: The multiples of the targets at which a regressor's loss is read. The first is the truth.
_MULTIPLES = np.array([1, 0.5, 0.8, 1.25, 2])


def check_class_criterion(net: NeuralNet, network: Network, sample: Tensor) -> None:
    """Refuse one of torch's losses that would not make the outputs the classes' probabilities.

    A loss of the user's own making is trusted.
    """
    if type(_criterion(net)).__module__.startswith("sklaplace."):
        return
    single, kind = network.n_outputs == 1, network.readout.kind
    labels = torch.arange(len(sample), device=sample.device) % 2
    with _trying(net, network, sample) as loss, _LossCalls() as calls, suppress(Exception):
        loss(None, labels)
    raw = first_tensor(network.run(sample.clone())).reshape(len(sample), -1)
    held = "one logit" if single and kind == "logits" else kind
    wanted = [w for call in calls.seen if (w := _expected(raw, *call)) is not None]
    # A loss with matrices of its own makes the logits, and the module only their features.
    has_head = any(it.ndim > 1 for part in _parts(net)[:1] for it in part.parameters())
    trusted = not (wanted or has_head or trains_by_torchs_loss(net))
    if trusted or any(held in kinds for kinds in wanted):
        return
    remedy = f"criterion=torch.nn.{'BCEWithLogitsLoss' if single else 'CrossEntropyLoss'}"
    if kind == "probabilities":
        remedy = f"the final {'sigmoid' if single else 'softmax'} removed, and {remedy}"
    kinds = next(filter(None, wanted), None)
    fault = f"expects {kinds[0]}" if kinds else "does not train them to give probabilities"
    raise ValueError(
        f"The module returns {held}, but {_name(net)} {fault}. Build the net with {remedy}. If it "
        "was trained in some other way, pass sklaplace.nets.freeze(net.module_)."
    )


def _expected(raw: Tensor, name: str, given: Tensor, target: Any) -> tuple[str, ...] | None:
    """Return what a module may return for a call of a loss to be right.

    That is ``None`` if the call is not on the module's ``raw`` outputs, or on their usual forms.
    """
    takes = _TAKES.get(name, ())
    if name == "soft_margin_loss" and not bool((target < 0).any()):  # It needs labels of ±1.
        takes = ()
    logits = ("one logit",) if raw.shape[1] == 1 else ("logits", "log-probabilities")
    squashed, logs = log_softmax(raw)[:, -raw.shape[1] :], "log-probabilities" in takes
    forms = [
        (raw, takes),
        ((raw + torch.finfo(raw.dtype).eps).log(), ("probabilities",) * logs),  # As skorch does.
        (raw.log(), ("probabilities",) * logs),
        (squashed, logits * logs),
        (squashed.exp(), logits * ("probabilities" in takes)),
    ]
    if given.numel() != raw.numel():
        return None
    given = given.reshape(raw.shape).to(raw)
    matches = [kinds for form, kinds in forms if given.allclose(form, 1e-2, 1e-3, equal_nan=True)]
    return sum(matches, ()) if matches else None


class _LossCalls(TorchFunctionMode):
    """Notes each call of one of torch's losses, with its input and target, and does not make it."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[str, Tensor, Any]] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if not (name in _TAKES or name.endswith("_loss")):
            return func(*args, **kwargs or {})
        self.seen.append((name, args[0], args[1]))
        return args[0].new_zeros(())


def output_meaning(net: NeuralNet, network: Network, sample: Tensor, y: np.ndarray) -> Meaning:
    """Tell what a regressor's outputs are, by where its loss is least for some targets like ``y``.

    Refuse a loss that is least somewhere else than at the targets or at Poisson's logarithms.
    """
    if trains_by_torchs_loss(net) and isinstance(_criterion(net), _OF_THE_ERROR):
        return "mean"
    truth = _positive_examples(y, len(sample))

    def losses_at(outputs: np.ndarray) -> np.ndarray | None:
        with _trying(net, network, sample) as loss, suppress(Exception):
            return np.array([float(loss(each, torch.tensor(truth)).sum()) for each in outputs])
        return None

    if losses_at(truth[None]) is None:  # A distribution of counts refuses any other target.
        truth = np.ceil(truth)
    means = _MULTIPLES[:, None, None] * truth
    poisson = (means - truth * np.log(means)).sum((1, 2))

    def is_poisson(losses: np.ndarray | None) -> bool:
        if losses is None or not np.isfinite(losses).all():
            return False
        ratios = (losses[1:] - losses[0]) / (poisson[1:] - poisson[0])
        return bool(np.ptp(ratios) < 0.02 * ratios.min())

    def rate(meaning: Meaning) -> Meaning:
        if y.min() < 0:
            raise ValueError(
                f"{_name(net)} is for counts and rates, but y has {y.min():g}. Mend y, or use "
                "MSELoss."
            )
        return meaning

    losses = losses_at(means)
    if losses is None or (np.isfinite(losses[0]) and (losses == losses[0]).all()):
        if not trains_by_torchs_loss(net):  # It cannot be tried, so go by its parts.
            parts = [it for it in _parts(net) if isinstance(it, nn.PoissonNLLLoss)]
            return rate("log rate" if parts[0].log_input else "rate") if parts else "mean"
    elif is_poisson(losses):
        return rate("rate")
    elif np.isfinite(losses[0]) and not (losses < losses[0]).any():
        return "mean"
    elif is_poisson(losses_at(np.log(means))):
        return rate("log rate")
    raise ValueError(
        f"{_name(net)} does not train the outputs to equal the targets, so they cannot be read as "
        "predictions. Move any link, offset or scaling from the loss into the module's forward, "
        "and use MSELoss, HuberLoss or another loss that is least at the target. For counts, use "
        "PoissonNLLLoss. If the outputs are the targets all the same, pass "
        "sklaplace.nets.freeze(net.module_)."
    )


def _positive_examples(y: np.ndarray, count: int) -> np.ndarray:
    """Return ``(count, k)`` positive targets of the usual sizes. Shares can be doubled."""
    columns = [abs(column[column != 0]) if column.any() else [1.0] for column in y.T]
    levels = np.linspace(0.3, 0.9, count)
    examples = np.column_stack([np.quantile(column, levels) for column in columns])
    return examples / 2 if examples.max() <= 1 else examples


@contextmanager
def _trying(net: NeuralNet, network: Network, sample: Tensor) -> Iterator[Callable[..., Tensor]]:
    """Yield the net's loss as a function of targets, and of outputs in place of the module's."""
    x = sample if network.fields is None else network.keywords(sample)

    def loss(outputs: np.ndarray | None, targets: Tensor) -> Tensor:
        twin = stand_in(net, network)
        vars(twin).update(history_=History())
        twin.history.new_epoch()
        twin.history.new_batch()
        for name, value in vars(net).items():
            if name.endswith("_") and name != "module_" and isinstance(value, nn.Module):
                vars(twin)[name] = copy.deepcopy(value)  # A loss may keep running figures.
        scripted = getattr(_criterion(net), "original_name", "")
        if outputs is None and hasattr(nn, scripted):  # TorchScript would hide the call.
            vars(twin)["criterion_"] = getattr(nn, scripted)().forward
        returned = twin.infer(copy.deepcopy(x))
        main = first_tensor(returned)
        floats = torch.promote_types(main.dtype, torch.float32)
        if outputs is not None:
            main.data = torch.tensor(outputs, dtype=floats, device=main.device).view(main.shape)
        if targets.numel() == main.numel():
            targets = targets.to(main.device, floats).view(main.shape)
        return twin.get_loss(main if _is_stock(net, "get_loss") else returned, targets, X=x)

    compiling = "torch._dynamo" in sys.modules  # Importing it takes seconds, as compiling does.
    eager = torch.compiler.set_stance("force_eager") if compiling else nullcontext()
    with eager, torch.no_grad(), network.forgetting(), catch_warnings(action="ignore"):
        yield loss


def stand_in(net: NeuralNet, network: Network) -> NeuralNet:
    """Return a net like this one that runs the network's copy, and leaves it in its mode."""
    twin = object.__new__(type(net))
    skipped = tuple(f"iterator_valid__{name}" for name in ("shuffle", "drop_last", "num_workers"))
    vars(twin).update({k: v for k, v in vars(net).items() if k not in skipped})
    vars(twin).update(module_=network.module, _set_training=lambda training=True: None)
    return twin


def _is_stock(net: NeuralNet, method: str) -> bool:
    return bool(getattr(type(net), method).__module__.startswith("skorch."))


def trains_by_torchs_loss(net: NeuralNet) -> bool:
    """Tell whether one of torch's losses, and nothing else, trains the net."""
    steps = "infer", "get_loss", "train_step", "train_step_single"
    stock = all(_is_stock(net, step) for step in steps)
    return stock and type(_criterion(net)).__module__.startswith("torch.nn.")


def _criterion(net: NeuralNet) -> Any:
    """Return the criterion, from under ``torch.compile``."""
    criterion = getattr(net, "criterion_", None)
    return getattr(criterion, "_orig_mod", criterion)


def _parts(net: NeuralNet) -> list[nn.Module]:
    criterion = _criterion(net)
    return list(criterion.modules()) if isinstance(criterion, nn.Module) else []


def _name(net: NeuralNet) -> str:
    criterion = _criterion(net)
    name = getattr(criterion, "__name__", type(criterion).__name__)
    return f"{name} under {type(net).__name__}"
