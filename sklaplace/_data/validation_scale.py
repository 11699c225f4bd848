"""Notice encoded validation rows that are on another scale than the training rows.

It is apart from ``validation_rows``, since posteriors import it and may not reach scikit-learn.
"""

import warnings

import numpy as np

from sklaplace._data.rows import Rows, batch_size

OTHER_SCALE = (
    "X_val is on a far different scale from X. It must be in this estimator's own input space: in "
    "a Pipeline, turn on metadata routing and set transform_input=['X_val']."
)


def warn_if_rescaled(training: Rows, validation: Rows) -> None:
    """Warn of validation rows that seem to have missed, or had, a step of preprocessing."""
    most = min(1000, batch_size(int(np.prod(training.data.shape[1:]))))
    train, valid = (
        rows.sample(min(len(rows), most)).double().flatten(1) for rows in (training, validation)
    )
    deviation = train.std(0, correction=0)
    varies = deviation > 0
    if not bool(varies.any()):
        return
    squares = ((valid - train.mean(0)) / deviation)[:, varies].square().mean(0)
    if bool(squares.median() > 9) or (len(valid) >= 10 and bool(squares.mean() < 0.04)):
        warnings.warn(OTHER_SCALE, stacklevel=2)
