"""How a detector of format 1 or 2 scores rows under ``method="auto"``.

No new fit makes this class. It is frozen, so that such a detector flags what it did.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from sklaplace._methods.novelty.features import Features
from sklaplace._methods.novelty.methods import LayerDistance
from sklaplace._methods.novelty.neighbors import Neighborhood
from sklaplace._saving.tags import saved


@saved("novelty.combination")
@dataclass(frozen=True)
class SixAlarms:
    """Minus the soft maximum of several alarms, so that any one of them can flag a row.

    One is how far the worst cell lies outside its column's range, from ``low`` to ``high``. Others
    are z-scores of the distances to neighbours in the input, the hidden layer and the logits. Where
    classes overlap, some of those are noise, and their maximum would be too. So their weighted
    mean, the consensus, is the main alarm, and each alone counts only beyond a ``handicap``.

    Attributes
    ----------
    inputs, broad
        The input's neighbours: a few in units of their own spacing, and more in fixed units.
    weights
        Those of the z-scores in the consensus, if there is one.
    """

    low: Tensor
    high: Tensor
    inputs: Neighborhood
    hidden: LayerDistance | None
    logits: LayerDistance | None
    broad: Neighborhood | None = None
    weights: Tensor | None = None
    handicap: float = 0.0

    def alarms(self, features: Features) -> Tensor:
        """Return a column for each alarm: the range, the z-scores, and their consensus."""
        x = features.inputs
        beyond = (x - x.clamp(self.low, self.high)).abs_().amax(1, keepdim=True)
        pairs = (self.inputs, x), (self.broad, x)
        more = (self.hidden, features.hidden), (self.logits, features.logits)
        scores = torch.stack(
            [view(values) for view, values in (*pairs, *more) if view and values is not None], 1
        )
        alarms = [2 * (2 * beyond).log(), scores - self.handicap]
        if self.weights is not None:
            alarms.append((scores * self.weights).sum(1, keepdim=True))
        return torch.cat(alarms, 1)

    def __call__(self, features: Features) -> Tensor:
        return -2 * (self.alarms(features) / 2).logsumexp(1)
