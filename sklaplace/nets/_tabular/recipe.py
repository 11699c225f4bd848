"""The size and the schedule of a built-in network, from the shape of the table."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    """The settings of one training."""

    n_members: int
    width: int
    batch_size: int
    n_steps: int
    n_pieces: int  # for one numeric column, at most
    learning_rate: float = 0.02
    # The last steps take all rows, at a fraction of the learning rate.
    refit_share: float = 0.2
    refit_rate: float = 0.4
    # The deviations of the noise injected in training, per unit of root held-out error.
    hidden_noise: float = 0.3
    input_noise: float = 0.1
    # Below one, as an average of members wants less weight decay than a lone member does.
    decay_factor: float = 0.6


def choose_recipe(
    n_rows: int,
    *,
    classifier: bool,
    n_outputs: int,
    n_members: int | None,
    width: int | None,
    max_epochs: int | None,
) -> Recipe:
    """Fill in the settings that the user left open."""
    small = n_rows < 3000
    batch_size = min(n_rows, 128 if small else 256)
    n_steps = round(16 * math.sqrt(n_rows))
    if max_epochs is not None:
        n_steps = max_epochs * math.ceil(n_rows / batch_size)
    return Recipe(
        n_members=n_members or (8 if small else 5),
        width=width or min(max(32 if small else 64, 4 * n_outputs), 128),
        batch_size=batch_size,
        n_steps=n_steps,
        n_pieces=min(max(n_rows // 50, 8), 48),
        input_noise=0.25 if classifier else 0.1,
    )
