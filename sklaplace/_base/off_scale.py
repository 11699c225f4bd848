"""Notice a frozen network that was trained on other units of the target than ``fit`` is given."""

import warnings

import numpy as np

from sklaplace._base.model import Model
from sklaplace._data.examples import Examples
from sklaplace._data.splits import subsample

_LEAST_ROWS, _MOST_ROWS = 30, 200
#: The outputs follow the targets beyond this correlation.
_FOLLOWS = 0.6
#: They are in other units if their spread is off by this factor, or their mean by this many of the
#: targets' deviations. A net that is merely undertrained stays within both.
_FACTOR, _OFFSET = 10.0, 2.0


def warn_if_off_scale(model: Model, examples: Examples) -> None:
    """Warn if a user's net has learnt the targets, but its outputs are of another size.

    The noise would absorb the difference, so intervals would cover while ``predict`` was far off.
    """
    if len(examples) < _LEAST_ROWS:
        return
    some = examples.take(subsample(len(examples), 1, _MOST_ROWS))
    outputs = model.trained.link(model.posterior.means(some.rows))
    for output, y in zip(outputs.cpu().numpy().T, some.targets.cpu().numpy().T, strict=True):
        if not (output.std() and y.std()) or np.corrcoef(output, y)[0, 1] < _FOLLOWS:
            continue
        ratio, offset = output.std() / y.std(), (output - y).mean() / y.std()
        if max(ratio, 1 / ratio) > _FACTOR or abs(offset) > _OFFSET:
            warnings.warn(
                f"The frozen net's outputs follow y, but on another scale: they are about "
                f"{output.mean():.3g} ± {output.std():.3g}, and y is {y.mean():.3g} ± "
                f"{y.std():.3g}. If it was trained on scaled targets, undo that in the module's "
                "forward, or scale y alike.",
                stacklevel=2,
            )
            return
