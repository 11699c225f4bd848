"""Choose a regressor's distribution, once its posterior is fitted."""

from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
from scipy.stats import shapiro

from sklaplace._base.model import Model
from sklaplace._data.duplicates import Duplicates, count_independent
from sklaplace._data.encoding import WITHOUT_COUNTS
from sklaplace._data.examples import Examples
from sklaplace._data.holdout import complements
from sklaplace._data.splits import equal_folds
from sklaplace._likelihoods.distributions import NormalDistribution
from sklaplace._likelihoods.flexible.features import Columns
from sklaplace._likelihoods.flexible.shape import (
    FlexibleNoise,
    Shape,
    in_units,
    noise_inputs,
    one_target,
)
from sklaplace._likelihoods.flexible.training import Errors, train
from sklaplace._likelihoods.flexible.tuning import tune
from sklaplace._likelihoods.noise import LogLinear, Noise
from sklaplace._likelihoods.support import Support
from sklaplace._training.context import FitContext
from sklaplace._training.fingerprint import digest
from sklaplace._training.seeding import seeded

#: "auto" stays Gaussian with fewer held-out rows, or more targets: each has a network of its own.
LEAST_ROWS, MOST_TARGETS = 50, 10
_N_MEMBERS = 5
#: The nats, over all the held-out rows, by which a mixture must beat the Gaussian.
_LEAST_GAIN = 5.0
#: A Gaussian will not do if it puts this share out of bounds, or spans this few whole numbers.
_MOST_OUTSIDE, _FEW_STEPS = 0.005, 10


class HeldOutGaussians(NamedTuple):
    """Held-out rows, with the Gaussians that a model gives them, in the targets' units.

    Attributes
    ----------
    shrinkage
        For each target, the size of the final network's errors over the size of these.
    columns, table, noise_ratio, ratio
        What ``Shape`` is to read, each with its values on these rows.
    """

    examples: Examples
    normal: NormalDistribution
    shrinkage: np.ndarray
    columns: Columns | None
    table: np.ndarray | None
    noise_ratio: LogLinear | None
    ratio: np.ndarray | None


def fit_shape(
    model: Model, context: FitContext, support: Support, *, force: bool, varying: bool
) -> Shape | None:
    """Give each target a mixture where that does better, or by ``force``.

    Return ``None`` if no target needs anything but the Gaussian. ``varying`` lets the noise
    depend on the row.
    """
    if not force and (len(context.training) < LEAST_ROWS or len(support.low) > MOST_TARGETS):
        return None
    held_out = _held_out(model, context, varying)
    examples = held_out.examples
    if (n := min(len(examples), count_independent(examples, LEAST_ROWS))) < LEAST_ROWS:
        if force:
            raise ValueError(
                f"distribution='flexible' needs {LEAST_ROWS} held-out rows to learn a shape from, "
                f"but there are {n:.0f}, copies aside. Pass more rows, or use distribution='auto'."
            )
        return None
    noises = tuple(
        _fit_noise(held_out, context, support, j, force, varying) for j in range(len(support.low))
    )
    flexible = np.array([noise is not None for noise in noises])
    support = replace(support, whole=support.whole & flexible)
    if not flexible.any():
        return Shape.gaussian(support) if support.bounded.any() else None
    return Shape(support, noises, held_out.columns, held_out.noise_ratio)


def _held_out(model: Model, context: FitContext, varying: bool) -> HeldOutGaussians:
    """Gather what a mixture may learn from, without letting a row's own target leak in.

    An estimate that leaves one row out differs from the network's output by that row's error,
    which a network that also saw the columns could work out. So only rows that were really held
    out come with their columns; and not even those if they have groups that are not known, which
    the columns would give away.
    """
    trained, found = context.trained, model.posterior.held_out(context, model.likelihood)
    examples, noise = found.examples, cast(Noise, model.likelihood)
    normal, shrinkage = found.likelihood.predictive(found.latent), np.ones(len(noise.level))
    source, ratio, unseen = noise.shape, None, context.validation is not None

    if not unseen and trained.folds is not None and context.held_out.examples is examples:
        # Go back to the folds' own outputs, which have been moved towards their targets.
        unseen, shrinkage = True, shrinkage * trained.folds.shrinkage
        targets, variance = examples.targets.cpu().numpy(), normal.noise
        if source is not None and (logs := context.held_out.log_variance) is not None:
            ratio = source.of_features(logs).cpu().numpy()
            variance = noise.level.cpu().numpy() * ratio
        loc = targets + (normal.loc - targets) / shrinkage
        normal = NormalDistribution(loc, variance / shrinkage**2, normal.latent / shrinkage**2)
    elif source is not None and (unseen or source.features.head is None):
        ratio = source.at(context.network, examples.rows).cpu().numpy()

    columns = table = None
    unknown_groups = examples.holdout is not None and examples.holdout.is_guess
    if varying and unseen and trained.encoding.raw and not unknown_groups:
        rows = examples.rows.array()[:, WITHOUT_COUNTS]
        columns = Columns.of(rows)
        table = columns(rows)
    normal, source = in_units(normal, trained.targets), None if ratio is None else source
    return HeldOutGaussians(examples, normal, shrinkage, columns, table, source, ratio)


def _fit_noise(
    held_out: HeldOutGaussians,
    context: FitContext,
    support: Support,
    j: int,
    force: bool,
    varying: bool,
) -> FlexibleNoise | None:
    """Return target ``j``'s mixture, or ``None`` to keep its Gaussian."""
    examples, units, own = held_out.examples, context.trained.targets, support[j]
    y = _snapped(units.decode(examples.targets.cpu().numpy())[:, j], own, units.scale[j])
    normal = one_target(held_out.normal, j)
    if not np.ptp(y):
        return None
    outside = np.mean(normal.cdf(own.low) + normal.sf(own.high)) > _MOST_OUTSIDE
    force = bool(force or outside or (own.whole and np.median(normal.std()) < _FEW_STEPS))
    if not force and _look_gaussian((y - normal.loc) / normal.std(), normal.loc):
        return None

    folds = _folds(examples, context.seed)
    weights, holdout = examples.weights.cpu().numpy(), examples.holdout

    def fit(table: np.ndarray | None) -> tuple[FlexibleNoise, np.ndarray]:
        features = noise_inputs(len(y), table, held_out.ratio, j)
        errors = Errors(features, normal.loc, y, weights, own, folds, holdout)
        key = digest([errors.features, errors.predicted, y, own, varying, context.seed])
        network = context.memo(
            ("mixture", key), lambda: train(errors, context.seed, varying=varying)
        )
        return tune(network, errors, normal, float(held_out.shrinkage[j]))

    noise, gains = fit(held_out.table)
    if holdout and held_out.table is not None:
        # The columns tell groups and times apart, so a mixture can learn each one's own error.
        blind, blind_gains = fit(None)
        if not holdout.confirms(gains - blind_gains):
            noise, gains = replace(blind, reads_columns=False), blind_gains
    better = gains.sum() > _LEAST_GAIN and (holdout is None or holdout.confirms(gains))
    return noise if force or better else None


def _folds(examples: Examples, seed: int) -> list[np.ndarray]:
    """Return the rows that each of a mixture's members does not train on."""
    if examples.holdout is not None:
        return [test for _, test in complements(examples.holdout.blocks(_N_MEMBERS))]
    with seeded(seed):
        return list(
            equal_folds(examples.targets.cpu(), Duplicates.among(examples), _N_MEMBERS).numpy()
        )


def _look_gaussian(errors: np.ndarray, predicted: np.ndarray) -> bool:
    """Test standardised errors together, and by thirds, since their shapes can cancel."""
    thirds = np.array_split(errors[predicted.argsort()], 3)
    parts = [errors, *(third for third in thirds if len(third) >= LEAST_ROWS)]
    return all(not np.ptp(part) or shapiro(part[:5000]).pvalue > 0.0025 for part in parts)


def _snapped(y: np.ndarray, support: Support, unit: float) -> np.ndarray:
    """Put targets back on their bounds and whole numbers, after the rounding error of scaling."""
    for bound in (support.low, support.high):
        y = np.where(np.isclose(y, bound, rtol=1e-14, atol=1e-12 * unit), bound, y)
    return support.snap(y)
