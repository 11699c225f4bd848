"""The parameter ``target_bounds``."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from sklaplace._checks import is_auto
from sklaplace._likelihoods.regression.support import Support

#: A value between the bounds is worth a warning if it has this share of the rows, and this many.
_SPIKE_SHARE, _SPIKE_ROWS = 0.2, 20


def parse_bounds(setting: Any) -> np.ndarray | None:
    """Return one or more pairs, ``(m, 2)``, with infinite open ends; or ``None`` for "auto"."""
    if is_auto(setting):
        return None
    given = np.array((None, None) if setting is None else setting, dtype=object)
    try:
        if given.ndim not in (1, 2) or given.shape[-1] != 2:
            raise ValueError
        pairs = np.where(np.equal(given, np.array(None)), [-np.inf, np.inf], given).astype(float)
        if not (pairs[..., 0] < pairs[..., 1]).all():
            raise ValueError
    except (TypeError, ValueError):
        raise ValueError(
            "target_bounds must be 'auto', None, or (low, high) with low < high and None for an "
            f"open end, such as (0, None); or one such pair for each target. Got {setting!r}."
        ) from None
    return pairs.reshape(-1, 2)


def given_support(pairs: np.ndarray, y: np.ndarray) -> Support:
    """Return bounds for each target, having checked that ``y`` keeps to them."""
    k = y.shape[1]
    if len(pairs) not in (1, k):
        raise ValueError(f"target_bounds has {len(pairs)} pairs, but y has {k} target(s).")
    low, high = np.broadcast_to(pairs, (k, 2)).T.copy()
    if (outside := (y < low) | (y > high)).any():
        row, j = np.argwhere(outside)[0]
        raise ValueError(
            f"{outside.sum()} target value(s) lie outside target_bounds, such as {y[row, j]:g}, "
            f"which is not between {low[j]:g} and {high[j]:g}. Widen the bounds, or mend y."
        )
    return Support(low, high, np.zeros(k, bool))


def open_support(n_targets: int) -> Support:
    """Return the support of targets that may be any real number."""
    ends = np.full(n_targets, np.inf)
    return Support(-ends, ends, np.zeros(n_targets, bool))


def with_whole_numbers(bounds: Support, atoms: Support) -> Support:
    """Let targets be whole if they were in training, with bounds that are whole too."""
    low = np.where(atoms.whole, np.ceil(bounds.low), bounds.low)
    high = np.where(atoms.whole, np.floor(bounds.high), bounds.high)
    return replace(bounds, low=low, high=high, whole=atoms.whole)


def warn_of_spikes(support: Support, y: np.ndarray) -> None:
    """Warn of a pile of targets that is at neither end of their range."""
    for j, column in enumerate(y.T):
        low, high, name = support.low[j], support.high[j], f"y[:, {j}]" if y.shape[1] > 1 else "y"
        values, counts = np.unique(column[(low < column) & (column < high)], return_counts=True)
        spike = len(values) and counts.max() >= max(_SPIKE_SHARE * len(column), _SPIKE_ROWS)
        if spike and not support.whole[j]:
            warnings.warn(
                f"{counts.max() / len(column):.0%} of {name} is exactly "
                f"{values[counts.argmax()]:g}. "
                "Only a whole number, or a pile at either end, gets a probability of its own, so "
                "the distribution spreads that value out. For its chance, use a classifier.",
                stacklevel=2,
            )


def shown_bounds(support: Support) -> Any:
    """Return ``target_bounds_``: a pair, or a list of pairs for several targets."""
    ends = np.c_[support.low, support.high]
    pairs = [tuple(float(end) if np.isfinite(end) else None for end in pair) for pair in ends]
    return pairs[0] if len(pairs) == 1 else pairs
