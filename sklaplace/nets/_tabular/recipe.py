"""The size and the schedule of a built-in network, from the shape of the table."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    """The settings of one training."""

    n_rows: int
    n_members: int
    width: int
    batch_size: int
    steps_asked: int | None
    learning_rate: float = 0.02
    # The last steps take all rows, at a fraction of the learning rate.
    refit_share: float = 0.2
    refit_rate: float = 0.4
    # The deviations of the noise injected in training, per unit of root held-out error.
    hidden_noise: float = 0.3
    input_noise: float = 0.1
    # Below one, as an average of members wants less weight decay than a lone member does.
    decay_factor: float = 0.6

    @property
    def n_steps(self) -> int:
        """The length of training."""
        return self.steps_asked or round(16 * math.sqrt(self.n_rows))

    @property
    def n_pieces(self) -> int:
        """The most pieces for one numeric column."""
        return min(max(self.n_rows // 50, 8), 48)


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
    return Recipe(
        n_rows=n_rows,
        n_members=n_members or (8 if small else 5),
        width=width or min(max(32 if small else 64, 4 * n_outputs), 128),
        batch_size=batch_size,
        steps_asked=max_epochs and max_epochs * math.ceil(n_rows / batch_size),
        input_noise=0.25 if classifier else 0.1,
    )
