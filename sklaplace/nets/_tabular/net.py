"""What the built-in networks share: their parameters, their input, and being skorch nets."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
import torch
from joblib import effective_n_jobs
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import Tags, check_consistent_length
from sklearn.utils.metadata_routing import MetadataRequest
from sklearn.utils.validation import check_is_fitted
from skorch import NeuralNet
from skorch.history import History

from sklaplace._checks import check_count_or, check_n_jobs, check_positive_or
from sklaplace._data.containers import require_rows
from sklaplace._data.cv import check_groups, find_holdout
from sklaplace._data.holdout import Holdout
from sklaplace._data.rows import working_on
from sklaplace._data.tables import take_rows
from sklaplace._network.device import resolve_device
from sklaplace._progress import showing
from sklaplace._saving.plain import Saved
from sklaplace._training.arithmetic import steady_arithmetic
from sklaplace._training.builtin import BuiltinNet
from sklaplace._training.known_splits import KnownSplits
from sklaplace.nets._penalties import ACET, OutlierExposure
from sklaplace.nets._tabular.constraints import is_constrained, read_constraints, signs_of_inputs
from sklaplace.nets._tabular.counts import count_copies
from sklaplace.nets._tabular.drift import measure_drift
from sklaplace.nets._tabular.importance import column_shares, new_level_sizes
from sklaplace.nets._tabular.losses import Loss
from sklaplace.nets._tabular.options import callbacks_by_name, choose_options
from sklaplace.nets._tabular.params import SavesParams
from sklaplace.nets._tabular.recipe import choose_recipe
from sklaplace.nets._tabular.slopes import measure_slopes, unsupported_slopes
from sklaplace.nets._tabular.supervisor import Supervisor
from sklaplace.nets._tabular.training import TrainedMembers, train
from sklaplace.preprocessing._encoder import TabularEncoder, fit_for_model
from sklaplace.preprocessing._exposure import Exposure
from sklaplace.preprocessing._values import DATE, INSTANT

_ROWS_PER_PASS = 2048
_SIZES = ("n_members", "width", "max_epochs")


class TabularNet(Saved, SavesParams, NeuralNet, BuiltinNet):
    """A skorch net with its own training loop, and so with few of skorch's training settings."""

    _weighted_layers = ("first", "second", "last")
    use_caching = "auto"  # skorch's scoring callbacks ask.
    __metadata_request__fit: ClassVar = {"groups": True}

    def __init__(
        self,
        *,
        encoder: TabularEncoder | None = None,
        n_members: int | str = "auto",
        width: int | str = "auto",
        max_epochs: int | str = "auto",
        lr: float | str = "auto",
        partners: bool = True,
        monotonic_cst: Any = None,
        callbacks: list[Any] | None = None,
        optimizer: type | None = None,
        optimizer__rho: float | str = "auto",
        optimizer__adaptive: bool = False,
        cv: Any = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        device: str | torch.device = "auto",
    ) -> None:
        self.encoder = encoder
        self.n_members = n_members
        self.width = width
        self.max_epochs = max_epochs
        self.lr = lr
        self.partners = partners
        self.monotonic_cst = monotonic_cst
        self.callbacks = callbacks
        self.optimizer = optimizer
        self.optimizer__rho = optimizer__rho
        self.optimizer__adaptive = optimizer__adaptive
        self.cv = cv
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.device = device

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """Put the attributes back as they were, if ``fit`` fails or is interrupted."""
        before = dict(vars(self))
        try:
            yield
        except BaseException:
            self.__dict__ = before
            raise

    def _train(
        self,
        X: Any,
        y: Any,
        targets: np.ndarray,
        weights: np.ndarray,
        counts: np.ndarray,
        groups: Any,
        loss: Loss,
        exposure: Exposure | None = None,
    ) -> TrainedMembers:
        """Train on ``targets``, which are ``y`` as class indices or standardised.

        ``counts`` are the ``weights`` without any class's factor, and without any ``exposure``.
        """
        sizes = {name: check_count_or(name, getattr(self, name), "auto") for name in _SIZES}
        check_positive_or("lr", self.lr, ("auto",))
        check_n_jobs(self.n_jobs)
        if not isinstance(self.partners, bool | np.bool_):
            raise ValueError(f"partners must be True or False; got {self.partners!r}.")
        constraints = read_constraints(self.monotonic_cst, X)
        if constraints and is_classifier(self) and loss.n_predictions > 2:
            raise ValueError(
                f"monotonic_cst needs two classes, and y has {loss.n_predictions}. Fit one class "
                "against the rest, or leave the columns free."
            )
        if exposure and exposure.position in constraints:
            raise ValueError(
                "monotonic_cst constrains the exposure, to which the mean is proportional already. "
                "Leave that column free."
            )
        self.partners_ = None
        device = resolve_device(self.device, X)
        check_consistent_length(X, targets)
        holdout = self._find_holdout(X, targets, weights, groups)
        if self._counts is not None and len(self._counts) == len(counts):
            counts = self._counts
        ignored = [exposure.position] if exposure else []
        copies = count_copies(X, targets, counts * (weights > 0), ignored)
        rows = np.arange(len(copies)).repeat(copies)
        kept, shares = X if (copies == 1).all() else take_rows(X, rows), 1 / copies[rows]
        weights, holdout = weights[rows] * shares, holdout and holdout.take(rows)
        with working_on(rows):
            self.encoder_ = encoder = fit_for_model(
                self.encoder,
                kept,
                targets[rows],
                weights,
                holdout,
                classes=is_classifier(self),
                monotone=tuple(constraints),
                exposure=exposure,
            )
        inputs, weights = encoder._encode(kept, training=True)[0], weights / weights.max()
        self._splits = KnownSplits.of(holdout, inputs, rows) if holdout else None
        if self._on_encoded is not None:
            self._on_encoded(kept, inputs)
            self._on_encoded = None  # A callback may pickle the net.
        options = choose_options(self, kept, encoder)
        recipe = choose_recipe(
            len(rows),
            classifier=is_classifier(self),
            n_outputs=loss.n_predictions,
            lr=None if isinstance(self.lr, str) else float(self.lr),
            **sizes,
        )
        with steady_arithmetic(effective_n_jobs(self.n_jobs or 1)), showing(bool(self.verbose)):
            trained = train(
                inputs,
                targets[rows],
                weights / weights.mean(),
                holdout=holdout,
                loss=loss,
                numeric=encoder._layout.numeric,
                held=unsupported_slopes(inputs, targets[rows], encoder._layout),
                signs=signs_of_inputs(constraints, encoder._layout),
                recipe=recipe,
                options=options,
                device=device,
                supervisor=Supervisor(self, kept, y[rows], options.callbacks),
            )
        self.module_, self.encoder_ = trained.module, encoder  # A callback may have loaded others.

        @cache
        def as_new() -> np.ndarray:  # A training row's effects are held-out ones.
            return encoder._encode(kept)[0] if encoder._layout.effects else inputs

        return trained._replace(source=rows, shares=shares, as_new=as_new)

    def _takes_trees(self) -> bool:
        """Tell whether it may have trees, which would undo what outliers have taught it."""
        return bool(self.partners) and self._with_trees and not self._learns_from_outliers()

    def _learns_from_outliers(self) -> bool:
        callbacks = callbacks_by_name(self.callbacks).values()
        return any(isinstance(it, OutlierExposure | ACET) and it.weight for it in callbacks)

    def _refuse_to_move(self, method: str) -> None:
        if is_constrained(self.monotonic_cst):
            raise ValueError(
                f"{method} changes the network's outputs, so it cannot keep monotonic_cst. Use the "
                "net alone, or under Laplace, RGPR, MAP or a deep ensemble."
            )

    def _weigh_surprises(self, trained: TrainedMembers) -> None:
        """Tell the encoder what unfamiliar cells do to the finished network."""
        module, inputs, layout = trained.module, trained.inputs, self.encoder_._layout

        @torch.no_grad()
        def outputs(rows: np.ndarray) -> np.ndarray:
            own = module.unlinked(module.last.bias.new_tensor(rows)).cpu().numpy()
            return (
                own if self.partners_ is None else own + replace(self.partners_, recall=None)(rows)
            )

        drifts = {
            j: measure_drift(outputs, inputs, layout, j)
            for position, j in enumerate(layout.quantities.tolist())
            if layout.kinds[j] in (DATE, INSTANT) and np.ptp(inputs[:, position])
            if not trained.tested_forward  # Or else the held-out errors have the drift in them.
        }
        for position, drift in measure_slopes(module, inputs).items():
            drifts[int(layout.quantities[position])] = drift
        shares = column_shares(module, inputs, layout.origin, self.n_features_in_)
        new_levels = {}
        if not is_classifier(self) and (levels := layout.level_indicators()):
            new_levels = new_level_sizes(module, inputs, levels)
            columns = [np.flatnonzero((layout.origin == j) & ~layout.numeric) for j in levels]
            module.embedding.average_blanks(inputs, columns)
        self.encoder_._weigh_surprises(shares, drifts, new_levels)

    def _find_holdout(
        self, X: Any, y: np.ndarray, weights: np.ndarray, groups: Any
    ) -> Holdout | None:
        """Return the splits of the estimator around this net, or else those of its own ``cv``."""
        if self._holdout is not None:
            if len(self._holdout.tester) != len(y):
                raise ValueError(
                    f"{type(self).__name__}.fit changes the number of rows, so cv and groups no "
                    "longer match them. Resample the rows, with their groups, before fit."
                )
            return self._holdout
        if self.cv is None and groups is None:
            return None
        seed = int(torch.randint(2**31, (), device="cpu"))
        return find_holdout(self.cv, X, y, check_groups(groups, len(y)), weights, seed)

    def _encode(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        require_rows(X, n_features=self.n_features_in_)
        return self.encoder_._encode(X)[0]

    def forward_iter(
        self, X: Any, training: bool = False, device: str | torch.device = "cpu"
    ) -> Iterator[torch.Tensor]:
        """Yield logits, or scaled targets, for one batch of raw rows after another.

        Parameters
        ----------
        X : table of shape (n, d)
            Raw rows.
        training : bool, default=False
            Whether the outputs carry gradients.
        device : str or torch.device, default="cpu"
            Where the outputs are put.
        """
        inputs, finish = self._encode(X), self._finisher(X)
        for start in range(0, len(inputs), _ROWS_PER_PASS):
            part = slice(start, start + _ROWS_PER_PASS)
            with torch.set_grad_enabled(training):
                outputs = finish(self.infer(inputs[part]), part)
            yield outputs.to(device)

    def _finisher(self, X: Any) -> Callable[[torch.Tensor, slice], torch.Tensor]:
        """Return what turns the outputs for some of the rows into those that ``forward`` gives."""
        return lambda outputs, part: outputs

    def infer(self, x: Any) -> torch.Tensor:
        """Return the output of ``module_``, with its partners, for encoded rows."""
        check_is_fitted(self)
        device = next(self.module_.parameters()).device
        x = torch.as_tensor(x, dtype=torch.float64, device=device)
        if self.partners_ is None:
            return self.module_(x)
        outputs = self.partners_.added_to(self.module_.unlinked(x), x.detach().cpu().numpy())
        return self.module_.link(outputs)

    def _finite_outputs(self, X: Any) -> np.ndarray:
        outputs = self.forward(X).numpy()
        overflowed = np.flatnonzero(~np.isfinite(outputs).all(axis=1))
        if len(overflowed):
            raise ValueError(
                f"The network overflows on {len(overflowed)} rows of X, starting with rows "
                f"{overflowed[:5].tolist()}: their values are too large."
            )
        return outputs

    @property
    def n_features_in_(self) -> int:
        """The number of columns seen in ``fit``."""
        return self.encoder_.n_features_in_

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the columns seen in ``fit``, where they had names."""
        return self.encoder_.feature_names_in_

    @property
    def readings_(self) -> dict[Any, str]:
        """How each column is read, in words."""
        return self.encoder_.readings_

    @property
    def initialized_(self) -> bool:
        """Whether the net is fitted: its module cannot be built before the data are seen."""
        return "module_" in vars(self)

    @cached_property
    def history_(self) -> History:
        """A row for each epoch, with its ``train_loss`` and ``valid_loss``."""
        return History()

    def __sklearn_is_fitted__(self) -> bool:
        return self.initialized_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags = TabularEncoder().__sklearn_tags__().input_tags
        return tags

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's parameters by name and, if ``deep``, those of its parts."""
        params = {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}
        for key, (part, name) in self._nested_params().items() if deep else ():
            params[key] = getattr(part, name)
        return params

    def set_params(self, **params: Any) -> Self:
        """Set any of those parameters; they take effect at the next ``fit``."""
        own = self.get_params(deep=False).keys()
        self.__dict__.update({key: params.pop(key) for key in own & params.keys()})
        if self.encoder is None and any(key.startswith("encoder__") for key in params):
            self.encoder = TabularEncoder()
        nested = self._nested_params()
        for key, value in params.items():
            if key not in nested:
                raise ValueError(
                    f"Invalid parameter {key!r} for {type(self).__name__}. Valid parameters are: "
                    f"{[*own, *nested]}."
                )
            setattr(*nested[key], value)
        return self

    def _nested_params(self) -> dict[str, tuple[Any, str]]:
        """Return the encoder's and the callbacks' parameters, under skorch's kind of keys."""
        parts: dict[str, Any] = {
            f"callbacks__{label}": part for label, part in callbacks_by_name(self.callbacks).items()
        }
        if isinstance(self.encoder, TabularEncoder):
            parts["encoder"] = self.encoder
        return {
            f"{prefix}__{name}": (part, name)
            for prefix, part in parts.items()
            for name in part.get_params(deep=False)
        }

    def get_metadata_routing(self) -> MetadataRequest:
        """Return which metadata the net asks for; it has no splitter to route any to."""
        return BaseEstimator.get_metadata_routing(self)

    @property
    def partial_fit(self) -> NoReturn:
        """Absent, as the network's size and schedule follow from the whole table."""
        raise AttributeError(f"{type(self).__name__} has no partial_fit: call fit on all rows.")

    def initialize(self) -> Self:
        """Do nothing: ``fit`` builds the module from the data, and ``load_params`` from a file."""
        return self

    def fit_loop(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuse, as training cannot be taken up again."""
        raise NotImplementedError(f"{type(self).__name__} is built from the data: call fit.")

    def trim_for_prediction(self) -> None:
        """Do nothing, as a fitted net keeps no training state."""
        check_is_fitted(self)

    # skorch's versions look after attributes that these nets do not have.
    __setattr__ = object.__setattr__
    __delattr__ = object.__delattr__
    __repr__ = BaseEstimator.__repr__
