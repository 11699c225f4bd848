"""From labels or target values to what the network's outputs stand for, and back."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.utils import assert_all_finite, check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from skorch import NeuralNetBinaryClassifier

from sklaplace._data.rows import Examples
from sklaplace._network.network import Network
from sklaplace._training.builtin import BuiltinNet


@dataclass(frozen=True)
class Labels:
    """The class of each output, in order."""

    classes: np.ndarray

    @staticmethod
    def check(y: Any, name: str) -> np.ndarray:
        """Return one label a row."""
        y = column_or_1d(y, warn=True, input_name=name)
        if not len(y):
            raise ValueError(f"Found {name} with 0 sample(s); at least one row is required.")
        if y.dtype.kind == "O" and not all(isinstance(label, str | int | float) for label in y):
            raise ValueError(f"Unknown label type: {name} has a missing or unusable label.")
        assert_all_finite(y, input_name=name)
        check_classification_targets(y)
        return np.asarray(y)

    @classmethod
    def of(cls, y: np.ndarray, weights: np.ndarray | None) -> "Labels":
        """Take the classes from the training labels."""
        return cls(np.unique(y))

    def require_trainable(self) -> None:
        """Refuse labels that a network cannot learn from."""
        if len(self.classes) < 2:
            raise ValueError(
                f"y has one class, {self.classes.tolist()[0]!r}, among its rows of positive "
                "weight. A classifier needs at least two."
            )

    def matched(self, net: Any, network: Network, *, frozen: bool) -> "Labels":
        """Fit the classes to a net's outputs."""
        size = max(network.n_outputs, 2)
        if frozen:
            classes = self._frozen_classes(net, size)
            order = classes.argsort()  # scikit-learn's tools take classes_ to be sorted.
            if network.n_outputs > 1:
                network.keep_outputs(order)
            elif order[0]:
                raise ValueError(
                    f"The frozen net has one logit and the classes {_few(classes)}, which are not "
                    "in sorted order. Encode y as 0 and 1."
                )
            return Labels(classes[order])
        if len(self.classes) > size:
            raise ValueError(
                f"y has {len(self.classes)} classes, but the module has only {network.n_outputs} "
                "output(s). Give it one output for each class."
            )
        if len(self.classes) < size:  # A fold that lacks a rare class.
            network.keep_outputs(range(len(self.classes)))
        return self

    def _frozen_classes(self, net: Any, size: int) -> np.ndarray:
        # skorch's binary classifier says [0, 1] whatever the labels were.
        own = None if isinstance(net, NeuralNetBinaryClassifier) else getattr(net, "classes_", None)
        seen = self.classes
        trained = getattr(net, "trained_labels_", seen[:0])
        if set(seen.tolist()) <= set(trained.tolist()) and len(trained) <= size:
            classes = trained
        elif own is not None and len(own) == size:
            classes = np.array(own)
        elif seen.dtype.kind in "iuf" and seen.min() >= 0 and seen.max() < size:
            classes = np.arange(size)
        elif seen.dtype.kind == "b" and size == 2:
            classes = np.array([False, True])
        elif seen.dtype.kind not in "iuf" and len(seen) == size:
            classes = seen
        else:
            classes = seen[:0]
        if not set(seen.tolist()) <= set(classes.tolist()):
            known = f"stand for {_few(classes)}" if len(classes) else "have no known classes"
            raise ValueError(
                f"y has the labels {_few(seen)}, but the frozen net's {size} classes {known}. "
                "Encode y as it was for training, or give the net classes=[...] in the order of "
                "its outputs."
            )
        same = set(seen.tolist()) == set(classes.tolist())
        return classes.astype(seen.dtype) if same else classes

    def joined(self, examples: Examples) -> "Labels":
        """Return the same classes: further rows add none."""
        return self

    def encode(self, y: np.ndarray, name: str = "y") -> np.ndarray:
        """Return each label's output."""
        values, inverse = np.unique(y, return_inverse=True)
        codes = {label: code for code, label in enumerate(self.classes.tolist())}
        if unknown := [label for label in values.tolist() if label not in codes]:
            raise ValueError(
                f"{name} has the labels {_few(unknown)}, which are not among the classes "
                f"{_few(self.classes)}. Drop these rows, or add their classes to the training rows."
            )
        return np.array([codes[label] for label in values.tolist()], dtype=np.int64)[inverse]


def _few(labels: Any) -> str:
    shown = np.asarray(labels).tolist()
    return str(shown) if len(shown) <= 8 else f"{str(shown[:8])[:-1]}, ...]"


@dataclass(frozen=True)
class Values:
    """Each target is ``offset + scale * output``. The rest describes it in training."""

    offset: np.ndarray
    scale: np.ndarray
    count: float
    mean: np.ndarray
    variance: np.ndarray

    @property
    def deviation(self) -> np.ndarray:
        """Each target's standard deviation, or 1 if it is constant."""
        return np.where(self.variance > 0, np.sqrt(self.variance), 1.0)

    @staticmethod
    def check(y: Any, name: str) -> np.ndarray:
        """Return float64 targets, ``(n, k)``."""
        try:
            values = check_array(y, ensure_2d=False, dtype=np.float64, input_name=name)
        except ValueError as error:
            if "could not convert" not in str(error):
                raise
            raise ValueError(f"{name} must be numeric, or use a classifier: {error}") from error
        return np.asarray(values).reshape(len(values), -1)

    @classmethod
    def of(cls, y: np.ndarray, weights: np.ndarray | None) -> "Values":
        """Measure the training targets."""
        shifted = y - y[0]
        mean = np.average(shifted, axis=0, weights=weights)
        variance = np.average((shifted - mean) ** 2, axis=0, weights=weights)
        count, size = float(len(y) if weights is None else weights.sum()), y.shape[1]
        return cls(np.zeros(size), np.ones(size), count, y[0] + mean, variance)

    def joined(self, examples: Examples) -> "Values":
        """Measure further training rows too."""
        y = self.offset + self.scale * examples.targets.cpu().numpy()
        new = self.of(y, examples.weights.cpu().numpy())
        count = self.count + new.count
        gap, share = new.mean - self.mean, new.count / count
        variance = (1 - share) * (self.variance + share * gap**2) + share * new.variance
        return replace(self, count=count, mean=self.mean + share * gap, variance=variance)

    def require_trainable(self) -> None:
        """Do nothing: any finite targets can be learnt."""

    def matched(self, net: Any, network: Network, *, frozen: bool) -> "Values":
        """Take over the scaling that a built-in net applies."""
        if network.n_outputs != len(self.scale):
            raise ValueError(
                f"y has {len(self.scale)} target(s), but the module has {network.n_outputs} "
                "output(s). Give it one output for each target."
            )
        if isinstance(net, BuiltinNet):
            return replace(self, offset=net.target_offset_.copy(), scale=net.target_scale_.copy())
        return self

    def encode(self, y: np.ndarray, name: str = "y") -> np.ndarray:
        """Return targets in the units of the network's outputs."""
        if y.shape[1] != len(self.scale):
            raise ValueError(f"{name} has {y.shape[1]} target(s); expected {len(self.scale)}.")
        return (y - self.offset) / self.scale
