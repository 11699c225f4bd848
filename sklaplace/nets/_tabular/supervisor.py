"""Keep a built-in net's ``history``, and show its epochs to skorch's callbacks."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from skorch.callbacks import LRScheduler
from skorch.dataset import Dataset
from skorch.history import History

from sklaplace._data.tables import take_rows
from sklaplace._training.supervision import until_early_stop
from sklaplace.nets._tabular.trainer import Reading, Trainer


class Supervisor:
    """Stands between the training loop and a net that has all its attributes but the module.

    After each epoch, callbacks see the net with the members merged as they are then, and two
    batches of the same rows: as members that train on them predict them, and as those that hold
    them out do. So a score for validation is out of sample.

    Parameters
    ----------
    X, y
        The training rows and targets as the user gave them.
    """

    def __init__(self, net: Any, X: Any, y: np.ndarray, callbacks: list[tuple[str, Any]]) -> None:
        self._net, self._X, self._y, self._callbacks = net, X, y, [cb for _, cb in callbacks]
        self.sets_schedule = any(isinstance(cb, LRScheduler) for cb in self._callbacks)
        self._best: dict[str, float] = {}
        net.history_, net.callbacks_ = History(), callbacks

    @contextmanager
    def training(self, trainer: Trainer, *, holds_out: bool) -> Iterator[None]:
        """Surround the epochs. ``EarlyStopping`` ends them, and may bring earlier weights back."""
        net, self._trainer, self._rate = self._net, trainer, trainer.recipe.learning_rate
        if not self._callbacks:
            yield
            return
        if not holds_out:
            raise ValueError(
                f"Callbacks watch held-out rows, and {len(self._y)} rows are too few to hold any "
                "out. Pass more rows, or no callbacks."
            )
        # It takes no steps, and is where schedulers and loggers look for the learning rate.
        net.optimizer_ = torch.optim.SGD([trainer.members.parameters], self._rate)
        self._show_module()
        # Every row is some member's training row, and another's validation row.
        rows = Dataset(self._X, self._y, length=len(self._y))
        self._datasets = {"dataset_train": rows, "dataset_valid": rows}
        for callback in self._callbacks:
            callback.initialize()
        self._notify("on_train_begin", X=self._X, y=self._y)
        with until_early_stop(net):
            yield
        self._notify("on_train_end", X=self._X, y=self._y)
        trainer.members.parameters.copy_(net.module_.training_state)
        del net.optimizer_
        for callback in self._callbacks:
            if isinstance(callback, LRScheduler):
                callback.initialize()  # Or it would keep the optimizer, and the weights with it.

    def learning_rate(self) -> float:
        """Return the rate of the latest epoch, before any warming up or cooling down."""
        return self._rate

    def begin_epoch(self) -> None:
        history, self._start = self._net.history_, time.perf_counter()
        history.new_epoch()
        history.record("epoch", len(history))
        if self._callbacks:
            self._notify("on_epoch_begin", **self._datasets)
            self._net.optimizer_.step()  # Or a scheduler warns.
            self._rate = self._net.optimizer_.param_groups[0]["lr"]

    def end_epoch(self, reading: Reading) -> None:
        history, probe = self._net.history_, reading.probe
        losses = torch.stack([reading.trained_on.mean(), reading.held_out.mean()]).tolist()
        sizes = torch.stack([probe.trained_on.sum(), probe.held_out.sum()]).tolist()
        if self._callbacks:
            self._show_module()
        for name, loss, size in zip(("train", "valid"), losses, sizes, strict=True):
            if size:
                history.record(f"{name}_loss", loss)
                history.record(f"{name}_loss_best", loss < self._best.get(name, np.inf))
                self._best[name] = min(loss, self._best.get(name, np.inf))
                if self._callbacks:
                    self._show_batch(reading, name, loss, size)
        history.record("dur", time.perf_counter() - self._start)
        if self._callbacks:
            self._notify("on_epoch_end", **self._datasets)

    def _show_module(self) -> None:
        members = self._trainer.members
        self._net.module_ = members.merged(self._trainer.recipe.n_members)
        self._net.module_.link = self._trainer.loss.link
        # Merging cannot be undone, so a state that a callback restores must bring its source.
        self._net.module_.register_buffer("training_state", members.parameters.clone())

    def _show_batch(self, reading: Reading, name: str, loss: float, size: int) -> None:
        training, history = name == "train", self._net.history_
        mask = reading.probe.trained_on if training else reading.probe.held_out
        rows = reading.probe.rows[mask].cpu().numpy()
        outputs = reading.outputs.mT[mask][:, : self._trainer.members.last.n_predictions]
        X, means = take_rows(self._X, rows), self._trainer.loss.link(outputs.double())
        shown = {"batch": (X, self._y[rows]), "training": training}
        history.new_batch()
        self._notify("on_batch_begin", **shown)
        history.record_batch(f"{name}_loss", loss)
        history.record_batch(f"{name}_batch_size", size)
        self._notify(
            "on_batch_end",
            **shown,
            loss=torch.tensor(loss),
            y_pred=self._net._finisher(X)(means, slice(None)),
        )

    def _notify(self, hook: str, **arguments: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(self._net, **arguments)
