"""Train a user's skorch net by its own ``fit``, adding sample weights, progress and checks."""

import dis
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from skorch import NeuralNet
from skorch.callbacks import EarlyStopping
from skorch.dataset import get_len
from torch import Tensor, nn
from torch.utils.data import Subset

from sklaplace._progress import bar
from sklaplace._training.own_splits import Recoder, brings_own_targets, recoded
from sklaplace._training.weighting import make_iterator, positions_in, unweigh, weighted_loss

_DROP_LAST = "iterator_train__drop_last"
BATCH_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d),
)


@dataclass(frozen=True)
class Split:
    """Which rows trained a net, ``None`` meaning all of them, and which it held out."""

    train: np.ndarray | None = None
    held_out: np.ndarray | None = None


def fit_supervised(
    net: NeuralNet,
    X: Any,
    y: np.ndarray,
    weights: np.ndarray | None,
    given: Split | None = None,
    recode: Recoder | None = None,
) -> Split:
    """Fit the net and return its split, which is its own unless one is ``given``.

    ``recode`` is for any rows that its split brings itself.
    Raise if training was interrupted or diverged.
    """
    methods = ["fit_loop", "on_epoch_end", "get_dataset", "get_split_datasets", "get_iterator"]
    if weights is not None:
        methods += ["infer", "get_loss"]
    with ExitStack() as changes, torch.enable_grad():
        overrides = _FitOverrides(net, X, y, weights, given, recode, changes)
        changes.enter_context(_overriding(net, {m: getattr(overrides, m) for m in methods}))
        with until_early_stop(net):  # A hook may stop before the first epoch or after the last.
            net.fit(X, y)
    if overrides.interrupted:
        raise KeyboardInterrupt
    _check_converged(net)
    return overrides.split


class _FitOverrides:
    """Overrides a few of a net's public methods for one ``fit``. Each calls the original."""

    def __init__(
        self,
        net: NeuralNet,
        X: Any,
        y: np.ndarray,
        weights: np.ndarray | None,
        given: Split | None,
        recode: Recoder | None,
        changes: ExitStack,
    ) -> None:
        self.net, self.X, self.given, self.changes = net, X, given, changes
        self.y, self.recode = y, recode
        self.mean_weight = 1.0 if weights is None else weights.mean()
        self.weights = None if weights is None else weights / self.mean_weight
        self.dataset: Any = None  # That of X and y, whose rows the weights belong to.
        self.brought: dict[int, np.ndarray] = {}  # The weights of other data sets, by their ids.
        self.split = Split()
        self.interrupted = False

    def fit_loop(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with bar(self.net.max_epochs, "Training", "epoch") as self.epochs:
                return type(self.net).fit_loop(self.net, *args, **kwargs)
        except KeyboardInterrupt as stop:
            self.interrupted = not _is_early_stop(self.net, stop)  # skorch swallows either kind.
            raise

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        type(self.net).on_epoch_end(self.net, *args, **kwargs)
        self.epochs.update()

    def get_split_datasets(self, *args: Any, **kwargs: Any) -> Any:
        validates = self.given is None or self.net.train_split
        with _overriding(self.net, {"train_split": self._split_as_given} if self.given else {}):
            train, valid = type(self.net).get_split_datasets(self.net, *args, **kwargs)
        train, valid = self._in_codes(train, 0), self._in_codes(valid, 1)
        if self.weights is not None and (
            id(train) in self.brought or self._weights_of(train) is None
        ):
            raise ValueError(
                "sample_weight cannot be matched to the rows, as the net's train_split does not "
                "say which it trains on. Have it return torch.utils.data.Subset objects."
            )
        self.split = _find_split(train, valid, get_len(self.X))
        if _leaves_batch_norm_one_row(self.net, len(train)):
            self.changes.enter_context(_overriding(self.net, {_DROP_LAST: True}))
        return train, valid if validates else None

    def _in_codes(self, part: Any, side: int) -> Any:
        """Recode a side of the split, if it has other rows than those of ``X``."""
        if self.recode is None or part is None or positions_in(part)[0] is self.dataset:
            return part
        if not brings_own_targets(self.net, self.X, self.y, side):
            return part
        part, weights = recoded(part, self.recode, next(self.net.module_.parameters()).dtype)
        if self.weights is not None and weights is not None:
            self.brought[id(part)] = weights / self.mean_weight
        return part

    def _split_as_given(self, dataset: Any, *args: Any, **kwargs: Any) -> tuple[Subset, Subset]:
        given: Any = self.given
        if len(dataset) != get_len(self.X):
            raise ValueError(
                "The net's data set has other rows than X, so cv and groups cannot split it. Leave "
                "them out, and pass the rows to tune on as X_val and y_val."
            )
        return Subset(dataset, given.train), Subset(dataset, given.held_out)

    def get_iterator(self, dataset: Any, training: bool = False) -> Any:
        return make_iterator(self.net, dataset, self._weights_of(dataset), training)

    def get_dataset(self, X: Any, y: Any = None) -> Any:
        dataset = type(self.net).get_dataset(self.net, X, y)
        if X is self.X and y is not None and self.dataset is None:
            self.dataset = dataset
        return dataset

    def infer(self, x: Any, **kwargs: Any) -> Any:
        return type(self.net).infer(self.net, unweigh(x)[0], **kwargs)

    def get_loss(self, y_pred: Any, y_true: Any, X: Any = None, training: bool = False) -> Tensor:
        return weighted_loss(self.net, y_pred, y_true, X, training)

    def _weights_of(self, dataset: Any) -> np.ndarray | None:
        source, positions = positions_in(dataset)
        if self.weights is None or source is not self.dataset or len(source) != len(self.weights):
            return self.brought.get(id(dataset))
        return self.weights if positions is None else self.weights[positions]


@contextmanager
def until_early_stop(net: NeuralNet) -> Iterator[None]:
    """Leave the block quietly if ``EarlyStopping`` ends it. Ctrl-C still interrupts."""
    try:
        yield
    except KeyboardInterrupt as stop:
        if not _is_early_stop(net, stop):
            raise


def _is_early_stop(net: NeuralNet, stop: KeyboardInterrupt) -> bool:
    """Tell whether ``stop`` is from a ``raise`` statement under a hook of an ``EarlyStopping``.

    Ctrl-C can arrive while such a hook runs, but not by a ``raise`` statement.
    """
    hooks = [
        getattr(getattr(callback, name), "__code__", None)
        for _, callback in getattr(net, "callbacks_", ())
        if isinstance(callback, EarlyStopping)
        for name in dir(callback)
        if name.startswith("on_")
    ]
    if not any(frame.f_code in hooks for frame, _ in traceback.walk_tb(stop.__traceback__)):
        return False
    last: Any = stop.__traceback__
    while last.tb_next is not None:
        last = last.tb_next
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def _find_split(train: Any, valid: Any, n_rows: int) -> Split:
    (source, trained), (valid_source, held_out) = positions_in(train), positions_in(valid)
    if len(source) != n_rows:
        warnings.warn(
            "The net's train_split does not say which rows it trains on, so all of X is taken "
            "to be training data. Have it return torch.utils.data.Subset objects, or pass "
            "X_val and y_val.",
            stacklevel=2,
        )
        return Split()
    if trained is None or valid_source is not source or held_out is None:
        return Split(trained)
    held_out = np.setdiff1d(held_out, trained)
    return Split(trained, held_out if len(held_out) else None)


def _leaves_batch_norm_one_row(net: NeuralNet, n_rows: int) -> bool:
    """Tell whether batch norm would get a last batch of one row, on which it cannot train."""
    size = net.get_params_for("iterator_train").get("batch_size", net.batch_size) or 0
    has_norm = any(isinstance(part, BATCH_NORMS) for part in net.module_.modules())
    return has_norm and 1 < size < n_rows and n_rows % size == 1 and _DROP_LAST not in vars(net)


def _check_converged(net: NeuralNet) -> None:
    """Refuse weights that are not finite, and a loss that ended far above where it began."""
    diverged = not all(bool(weight.isfinite().all()) for weight in net.module_.parameters())
    losses = [b["train_loss"] for row in net.history for b in row["batches"] if "train_loss" in b]
    restores = any(getattr(callback, "load_best", False) for _, callback in net.callbacks_)
    if losses and not restores:
        diverged |= not np.min(losses[1:][-3:] or losses) <= 1e4 * max(abs(losses[0]), 1)
    if diverged:
        raise ValueError(
            "Training diverged: the net's loss or weights blew up, or became NaN. Lower its "
            f"learning rate (lr={net.lr!r}), and scale the inputs and the targets."
        )


@contextmanager
def _overriding(net: NeuralNet, attributes: dict[str, Any]) -> Iterator[None]:
    """Set attributes on the net, and hide them from ``get_params`` and from pickles.

    They are hidden because a callback may save or clone the net meanwhile. The contexts may nest.
    """

    def hiding(method: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> dict[str, Any]:
            return {k: v for k, v in method(*args, **kwargs).items() if k not in added}

        return call

    added = {name: hiding(getattr(net, name)) for name in ("get_params", "__getstate__")}
    added.update(attributes)
    originals = {name: vars(net)[name] for name in added.keys() & vars(net).keys()}
    vars(net).update(added)
    try:
        yield
    finally:
        for name in added:
            del vars(net)[name]
        vars(net).update(originals)
