"""What a network's outputs stand for: class labels, or target values."""

from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from sklaplace._data.moments import Moments
from sklaplace._data.time_units import time_unit
from sklaplace._saving.tags import saved

#: Whole-numbered targets with more distinct values are taken to be quantities.
_MOST_CLASSES = 30


@saved("labels")
@dataclass(frozen=True)
class Labels:
    """The class of each output, in order, and any ``factors`` on the weights of their rows."""

    classes: np.ndarray
    factors: list[tuple[Any, float]] | None = None
    log_scale = 0.0  # A probability has no units.

    def require_trainable(self) -> None:
        """Refuse labels that a network cannot learn from."""
        if len(self.classes) < 2:
            raise ValueError(
                f"y has one class, {self.classes.tolist()[0]!r}, among its rows of positive "
                "weight. A classifier needs at least two."
            )

    def joined(self, other: "Labels") -> "Labels":
        """Return the same classes: further rows add none."""
        return self

    def encode(self, y: np.ndarray, name: str = "y") -> np.ndarray:
        """Return each label's output."""
        values, inverse = np.unique(y, return_inverse=True)
        codes = {label: code for code, label in enumerate(self.classes.tolist())}
        if unknown := [label for label in values.tolist() if label not in codes]:
            raise ValueError(
                f"{name} has the labels {few(unknown)}, which are not among the classes "
                f"{few(self.classes)}. Drop these rows, or add their classes to the training rows."
            )
        return np.array([codes[label] for label in values.tolist()], dtype=np.int64)[inverse]


def few(labels: Any) -> str:
    """Show the first few labels in a message."""
    shown = np.asarray(labels).tolist()
    return str(shown) if len(shown) <= 8 else f"{str(shown[:8])[:-1]}, ...]"


@saved("values")
@dataclass(frozen=True)
class Values:
    """Each target is ``offset + scale * output``. ``moments`` are those of its training values."""

    offset: np.ndarray
    scale: np.ndarray
    moments: Moments

    @property
    def deviation(self) -> np.ndarray:
        """Each target's standard deviation, or 1 if it is constant."""
        deviation = self.moments.deviation.numpy()
        return np.where(deviation > 0, deviation, 1.0)

    @property
    def log_scale(self) -> float:
        """What a row's log-density loses on going from the outputs' units to the targets'."""
        return float(np.log(self.scale).sum())

    def standardized(self) -> "Values":
        """Let the outputs stand for standardised targets."""
        return replace(self, offset=self.moments.mean.numpy(), scale=self.deviation)

    def require_trainable(self) -> None:
        """Do nothing: any finite targets can be learnt."""

    def joined(self, other: "Values") -> "Values":
        """Measure further training rows too."""
        return replace(self, moments=self.moments.joined(other.moments))

    def encode(self, y: np.ndarray, name: str = "y") -> np.ndarray:
        """Return targets in the units of the network's outputs."""
        if y.shape[1] != len(self.scale):
            raise ValueError(f"{name} has {y.shape[1]} target(s); expected {len(self.scale)}.")
        return (y - self.offset) / self.scale

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        """Return outputs in the targets' units."""
        return outputs * self.scale + self.offset


def guess_task(y: Any) -> str:
    """Tell labels from quantities."""
    values = np.asarray(y)
    if str(getattr(y, "dtype", "")).lower().startswith(("categor", "enum")):
        return "classification"
    if values.ndim == 2 and values.shape[1] > 1:
        return "regression"
    if time_unit(y) is not None:
        return "regression"
    if values.dtype.kind == "O":  # A gap among numbers must not make them pass for labels.
        known = [value for value in values.ravel() if value is not None]
        values = np.array([float(v) if isinstance(v, Decimal | Fraction) else v for v in known])
    if values.dtype.kind not in "iuf":
        return "classification"
    distinct = np.unique(values)
    few = len(distinct) <= min(_MOST_CLASSES, max(2, len(values) // 2))
    return "classification" if few and (distinct == distinct.round()).all() else "regression"
