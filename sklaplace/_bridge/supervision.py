"""Train a user's skorch net through its own ``fit``, and mend what skorch leaves undone."""

import traceback
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import sparse
from skorch import NeuralNet
from skorch.callbacks import EarlyStopping
from torch import Tensor, nn
from torch.utils.data import Subset

from sklaplace._core.progress import bar

_ROWS, _WEIGHT = "sklaplace_rows", "sklaplace_weight"
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


@dataclass(frozen=True)
class Split:
    """Which rows trained a net, ``None`` meaning all of them, and which it held out."""

    train: np.ndarray | None = None
    held_out: np.ndarray | None = None


def fit_supervised(net: NeuralNet, X: Any, y: np.ndarray, weights: np.ndarray | None) -> Split:
    """Fit the net, with weighted rows, and raise where skorch would return a broken one."""
    supervisor = _Supervisor(net, X, weights)
    methods = ["fit_loop", "on_epoch_end", "get_split_datasets"]
    if weights is not None:
        methods += ["get_dataset", "infer", "get_loss"]
    vars(net).update({name: getattr(supervisor, name) for name in methods})
    try:
        with torch.enable_grad():
            net.fit(X, y)
    finally:
        for name in methods + supervisor.settings:
            del vars(net)[name]
    if supervisor.interrupted:
        raise KeyboardInterrupt
    _check_converged(net)
    return supervisor.split


class _Supervisor:
    """Stands in for a few of a net's methods during one ``fit``, each calling the class's own."""

    def __init__(self, net: NeuralNet, X: Any, weights: np.ndarray | None) -> None:
        self.net, self.X, self.weights = net, X, weights
        self.split = Split()
        self.interrupted = False
        self.settings: list[str] = []

    def fit_loop(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with bar(self.net.max_epochs, "Training", "epoch") as self.epochs:
                return type(self.net).fit_loop(self.net, *args, **kwargs)
        except KeyboardInterrupt as stop:
            # skorch swallows this exception, since EarlyStopping raises it too.
            *_, (frame, _) = traceback.walk_tb(stop.__traceback__)
            self.interrupted = not isinstance(frame.f_locals.get("self"), EarlyStopping)
            raise

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        type(self.net).on_epoch_end(self.net, *args, **kwargs)
        self.epochs.update()

    def get_split_datasets(self, *args: Any, **kwargs: Any) -> Any:
        net, n_rows = self.net, self.X.shape[0]
        train, valid = type(net).get_split_datasets(net, *args, **kwargs)
        (source, trained), (valid_source, held_out) = _positions(train), _positions(valid)
        if len(source) != n_rows:
            warnings.warn(
                "The net's train_split does not say which rows it trains on, so all of X is taken "
                "to be training data. Have it return torch.utils.data.Subset objects, or pass "
                "X_val and y_val.",
                stacklevel=2,
            )
        elif trained is not None:
            own = valid_source is source and held_out is not None
            unseen = np.setdiff1d(held_out if own else trained, trained)  # type: ignore[arg-type]
            self.split = Split(trained, unseen if len(unseen) else None)

        # Batch norm cannot train on a last batch of one row.
        size = net.get_params_for("iterator_train").get("batch_size", net.batch_size) or 0
        has_norm = any(isinstance(part, _BATCH_NORMS) for part in net.module_.modules())
        name = "iterator_train__drop_last"
        if has_norm and 1 < size < len(train) and len(train) % size == 1 and name not in vars(net):
            vars(net)[name] = True
            self.settings.append(name)
        return train, valid

    def get_dataset(self, X: Any, y: Any = None) -> Any:
        if X is self.X and y is not None and self.weights is not None:
            rows = X.toarray() if sparse.issparse(X) else X
            X = {_ROWS: rows, _WEIGHT: self.weights / self.weights.mean()}
        return type(self.net).get_dataset(self.net, X, y)

    def infer(self, x: Any, **kwargs: Any) -> Any:
        return type(self.net).infer(self.net, x[_ROWS] if isinstance(x, dict) else x, **kwargs)

    def get_loss(self, y_pred: Any, y_true: Any, X: Any = None, training: bool = False) -> Tensor:
        net, criterion = self.net, self.net.criterion_
        if not isinstance(X, dict):  # A validation set of the user's own.
            return type(net).get_loss(net, y_pred, y_true, X=X, training=training)
        reduction = getattr(criterion, "reduction", None)
        if reduction in ("mean", "sum"):
            criterion.reduction = "none"
            try:
                loss = type(net).get_loss(net, y_pred, y_true, X=X[_ROWS], training=training)
            finally:
                criterion.reduction = reduction
            if loss.shape[:1] == X[_WEIGHT].shape:
                weighted = loss.reshape(len(loss), -1) * X[_WEIGHT].to(loss)[:, None]
                return weighted.mean() if reduction == "mean" else weighted.sum()
        raise ValueError(
            f"sample_weight needs a loss for each row, which {type(criterion).__name__} under this "
            "net does not give. Use a criterion that honours reduction='none', as torch's do."
        )


def _positions(dataset: Any) -> tuple[Any, np.ndarray | None]:
    """Return the data set under any ``Subset``s, and the positions that they pick from it."""
    positions = None
    while isinstance(dataset, Subset):
        indices = np.asarray(dataset.indices, dtype=np.intp)
        dataset, positions = dataset.dataset, indices if positions is None else indices[positions]
    return dataset, positions


def _check_converged(net: NeuralNet) -> None:
    """Refuse weights that are not finite, and a loss that ended far above where it began."""
    diverged = not all(bool(weight.isfinite().all()) for weight in net.module_.parameters())
    losses = [b["train_loss"] for row in net.history for b in row["batches"] if "train_loss" in b]
    restores = any(getattr(callback, "load_best", False) for _, callback in net.callbacks_)
    if losses and not restores:
        diverged |= not np.min(losses[-3:]) <= 1e4 * max(abs(losses[0]), 1)
    if diverged:
        raise ValueError(
            "Training diverged: the net's loss or weights blew up, or became NaN. Lower its "
            f"learning rate (lr={net.lr!r}), and scale the inputs and the targets."
        )
