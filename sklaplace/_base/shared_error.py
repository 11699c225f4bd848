"""Fit a model's ``SharedError``, and work out what it means for the errors of some rows."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from scipy import sparse
from scipy.special import ndtri
from scipy.stats import t as student

from sklaplace._base.model import Model
from sklaplace._base.rates import all_events, exposures
from sklaplace._data.examples import Examples
from sklaplace._data.holdout import dependence
from sklaplace._data.partitions import Partitioned
from sklaplace._data.splits import subsample
from sklaplace._likelihoods.correlation import matrix_root
from sklaplace._likelihoods.gaussian import View
from sklaplace._likelihoods.held_out import HeldOut
from sklaplace._likelihoods.regression.rates import Rates, exposure_of
from sklaplace._likelihoods.shared_error import (
    Errors,
    SharedError,
    UnitEffect,
    summing_matrix,
)
from sklaplace._network.recording import Batch
from sklaplace._network.row_features import RowFeatures
from sklaplace._training.context import FitContext

#: The most features, and the most numbers that the classes' covariances may hold between them.
_MOST_FEATURES, _MOST_NUMBERS = 64, 100_000
#: How many training rows stand in for held-out ones, where nothing else has asked for those.
_STAND_INS = 1000

StandIn = Literal["leave-one-out", "training rows"] | None


def fit_shared_error(
    model: Model, context: FitContext, earlier: SharedError | None, stand_in: StandIn
) -> SharedError | None:
    """Fit it to the model's held-out rows. ``earlier`` is the model's, before rows were added.

    If there are no validation rows and no folds, ``stand_in`` says what serves. Leave-one-out is
    worth its cost only where the model is tuned on it anyway, and some fits read no rows at all.
    Nor are rows fetched from a cluster for this alone.
    """
    training, network, classes = context.training, model.posterior.network, context.classifier
    n_trained = _size(training) + (earlier.n_trained if earlier else 0)
    if earlier and context.validation is None:
        return replace(earlier, n_trained=n_trained)
    if stand_in == "leave-one-out" or context.validation or context.trained.folds is not None:
        held_out = model.posterior.held_out(context, model.likelihood)
    elif stand_in is None or isinstance(training.rows.data, Partitioned):
        return None
    else:
        some = training.take(subsample(len(training), network.n_outputs, _STAND_INS))
        latent = model.posterior.latent(some.rows, _view(model))
        means = model.trained.with_partners(latent.mean, some.rows)
        held_out = HeldOut(some, replace(latent, mean=means), "estimate")
    dependent = dependence(training.holdout) is not None
    if not dependent and (more := all_events(context, held_out)) is not None:
        held_out = HeldOut(more, model.posterior.latent(more.rows), "estimate")

    if model.shared_error:  # It extends another model, on the same network.
        features = model.shared_error.features
    else:
        most = _MOST_FEATURES
        if classes:
            most = int(np.clip(np.sqrt(_MOST_NUMBERS / network.n_outputs), 1, most))
        features = RowFeatures.of(network, held_out.examples, most)
    design = features.at(network, held_out.examples.rows)
    errors, effect = _errors(model, held_out), None
    if errors.units is not None:
        groups = [it.holdout.groups for it in (training, held_out.examples) if it.holdout]
        sizes = [int(np.bincount(labels).max()) for labels in groups if labels is not None]
        effect = UnitEffect.of(errors, max(sizes, default=None), classes=classes)
        n_trained = n_trained if dependent else effect.count
    elif dependent:
        n_trained = float(training.weights.sum())
    options = {"apart": held_out.source == "validation", "classes": classes}
    return SharedError.of(features, design, errors, effect, n_trained, **options)


def _size(examples: Examples) -> float:
    """Return the examples' weight or, if they depend on each other, the number of their units."""
    holdout = dependence(examples.holdout)
    return float(examples.weights.sum() if holdout is None else holdout.units().max() + 1)


def _view(model: Model) -> View:
    return model.likelihood.without_sampling().view


def _errors(model: Model, held_out: HeldOut) -> Errors:
    examples, latent = held_out.examples, held_out.latent
    found: Any = model.likelihood.of_held_out(model.posterior.network, held_out).predictive(latent)
    y, weights = examples.targets.cpu().numpy(), examples.weights.cpu().numpy()
    outcomes = None
    if examples.classifier:
        p = found.log_probabilities().exp().cpu().numpy()
        scores, information = (y[:, None] == np.arange(p.shape[1])) - p, p * (1 - p)
    else:
        scores, information = (y - found.mean()) / found.std().clip(1e-150), np.ones_like(y)
        outcomes = y, found.mean()
        if isinstance(rates := model.likelihood, Rates):
            scores, outcomes, weights = rates.standardized_errors(held_out)
            information = rates.information(exposure_of(examples))
        scores *= np.sqrt(information / np.average(scores**2, 0, weights).clip(1e-300))
    doubt = latent.narrowed(_view(model)) if latent.view == "joint" else latent
    units = holdout.units() if (holdout := dependence(examples.holdout)) else None
    return Errors(scores, information, doubt.variance.cpu().numpy(), weights, units, outcomes)


@dataclass(frozen=True)
class Sources:
    """Where the error that some rows share comes from. Variances are in the outputs' units.

    Attributes
    ----------
    features
        ``(n, d)``: what ``shared`` predicts the rows' errors from.
    doubt, untested
        ``(n, k)``: the latent variance, and the part of it that lies beyond the held-out rows'.
    unseen
        A sparse root of the covariance that unseen values add, which ``untested`` leaves out.
    information
        How much of the shared error a regressor's row has beside its noise: 1, but for exposures.
    """

    shared: SharedError
    features: np.ndarray
    doubt: np.ndarray
    untested: np.ndarray
    unseen: Any
    information: np.ndarray | float = 1.0

    @classmethod
    def of(cls, model: Model, X: Any) -> "Sources":
        """Find them in one pass through the network."""
        if (shared := model.shared_error) is None:
            raise ValueError(
                "This model has not measured the error that rows share. If an earlier release "
                "saved it, fit it again. If its fit tuned on no rows, pass X_val to fit."
            )
        posterior, rows, view = model.posterior, model.trained.encode(X), _view(model)

        def work(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
            of_input = shared.features.of_input(batch.x)
            doubt = posterior.marginals(batch, view).variance.cpu().numpy()
            return shared.features.of_batch(batch, of_input), doubt

        names = tuple(dict.fromkeys(posterior.layer_names + shared.features.layer_names))
        memory = posterior.memory_per_row(view) + 4 * len(shared.features.centre)
        batches = posterior.network.map(work, rows, names, memory)
        features, doubt = map(np.concatenate, zip(*batches, strict=True))
        unseen = model.surprise_root(X, len(rows))
        if view == "centered":
            unseen = unseen * np.sqrt(1 - 1 / doubt.shape[1])
        untested = (doubt - _row_squares(unseen) - shared.tested).clip(0)
        if isinstance(rates := model.likelihood, Rates):
            information = rates.information(exposures(model.trained, X))
            return cls(shared, features, doubt, untested, unseen, information)
        return cls(shared, features, doubt, untested, unseen)

    @property
    def unfamiliar(self) -> np.ndarray:
        """The latent variance that the held-out rows say nothing of, ``(n, k)``."""
        return self.untested + _row_squares(self.unseen)

    def of_targets(self, variance: np.ndarray, epistemic: np.ndarray) -> "RowErrors":
        """Describe a regressor's errors, given their variance and its epistemic part."""
        rate = epistemic / np.where(self.doubt > 0, self.doubt, np.inf)
        ordinary = np.maximum(variance - rate * self.unfamiliar, 1e-12 * variance).clip(1e-300)
        return RowErrors.of(
            self, variance, self.information * np.ones_like(variance), rate / ordinary
        )

    def of_classes(self, probabilities: np.ndarray) -> "RowErrors":
        """Describe the errors of the rows' indicators of each class."""
        variance = probabilities * (1 - probabilities)
        return RowErrors.of(self, variance, variance, variance * self._to_log_odds)

    def log_odds_variance(self) -> np.ndarray:
        """Return the mean squared error of each class's log-odds, ``(n, classes)``."""
        return self.shared.of_rows(self.features) + self._to_log_odds * self.unfamiliar

    @property
    def _to_log_odds(self) -> float:
        """The variance of a class's log-odds against the rest, over that of its centred logit."""
        k = self.doubt.shape[1]
        return (k / (k - 1)) ** 2 if k > 1 else 1.0


@dataclass(frozen=True)
class RowErrors:
    """Each row's error in each output, as independent noise plus loadings on shared causes.

    Attributes
    ----------
    noise
        ``(n, k)``: the deviation that is left once the ``sources`` have had their part.
    fitted, latent
        ``(n, k)``: how far a row moves for each unit of the regression's error, and of the latent.
    """

    sources: Sources
    noise: np.ndarray
    fitted: np.ndarray
    latent: np.ndarray

    @classmethod
    def of(
        cls, sources: Sources, variance: np.ndarray, fitted: np.ndarray, latent: np.ndarray
    ) -> "RowErrors":
        """Divide each row's ``variance``, given what a unit of each source adds to the noise."""
        added = fitted * sources.shared.of_rows(sources.features) + latent * sources.unfamiliar
        noise = np.sqrt(variance / (1 + added))
        return cls(sources, noise, noise * np.sqrt(fitted), noise * np.sqrt(latent))

    def between_rows(
        self,
        outputs: np.ndarray,
        weights: np.ndarray,
        segments: np.ndarray,
        groups: np.ndarray,
        coverage: float,
    ) -> np.ndarray:
        """Return what the covariance between rows adds to the variance of each segment's total.

        Each row counts as the weighted sum of some ``outputs``. ``groups`` numbers the units within
        the segments from zero. Where few units measured their effect, it is widened as Student's t
        is at this ``coverage``.
        """
        adder = summing_matrix(segments)
        mixing = weights[:, None] * target_root(self.sources.shared, outputs)
        result = self._of_regression(outputs, weights, mixing, adder)
        result += self._of_doubt(outputs, mixing, adder)
        if effect := self.sources.shared.effect:
            level, owners = (1 + coverage) / 2, np.zeros(groups.max() + 1, int)
            owners[groups] = segments
            sizes = (self.noise * np.sqrt(self.sources.information))[:, outputs]
            of_groups = crossed(summing_matrix(groups), sizes * weights @ effect.root(outputs))
            widening = (student.ppf(level, max(effect.count - 1, 1)) / ndtri(level)) ** 2
            result += widening * np.bincount(owners, of_groups)
        return result.clip(0)

    def _of_regression(
        self, outputs: np.ndarray, weights: np.ndarray, mixing: np.ndarray, adder: Any
    ) -> np.ndarray:
        """Return each total's mean squared error by the regression, less its rows' own."""
        shared, features = self.sources.shared, self.sources.features
        fitted = self.fitted[:, outputs]
        found = (fitted * (features @ shared.slopes[outputs].T)) @ weights
        loadings, whitened = fitted @ mixing, features @ shared.root(outputs[0])
        each = [((adder.multiply(own) @ whitened) ** 2).sum(1) for own in loadings.T]
        of_rows = (loadings**2).sum(1) * np.einsum("nd,nd->n", whitened, whitened)
        of_sums = shared.mean_square(adder @ found, np.sum(each, axis=0))
        return of_sums - adder @ shared.mean_square(found, of_rows)

    def _of_doubt(self, outputs: np.ndarray, mixing: np.ndarray, adder: Any) -> np.ndarray:
        """Return the covariances that come of untested latent variance and of unseen values."""
        latent, unseen = self.latent[:, outputs], self.sources.unseen
        untested = np.broadcast_to(self.sources.untested, self.latent.shape)[:, outputs]
        result = crossed(adder, (latent * np.sqrt(untested)) @ mixing)
        for own in (latent @ mixing).T if unseen.nnz else ():
            result += crossed(adder, sparse.diags_array(own) @ unseen)
        return result


def target_root(shared: SharedError, outputs: np.ndarray) -> np.ndarray:
    """Return a root of the correlation between a row's errors in some targets, or in one class."""
    if shared.correlation is None:
        return np.ones((1, 1))
    return matrix_root(shared.correlation[np.ix_(outputs, outputs)])


def crossed(adder: Any, loadings: Any) -> np.ndarray:
    """Return, for each sum, the covariances of all pairs of different rows in it, added up."""
    return (_row_squares(adder @ loadings) - adder @ _row_squares(loadings))[:, 0]


def _row_squares(matrix: Any) -> np.ndarray:
    """Return each row's sum of squares as a column, for a dense or a sparse array."""
    return np.asarray((matrix * matrix).sum(axis=1)).reshape(-1, 1)
