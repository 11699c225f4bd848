"""The size and the schedule of a built-in network, from the shape of the table."""

import math
from dataclasses import dataclass

#: Beyond this many rows the inputs' noise fades, as a prior's weight does.
_ROWS_AT_FULL_NOISE = 4000


@dataclass(frozen=True)
class Recipe:
    """The settings of one training. ``n_rows`` leaves copies aside, and an epoch does not."""

    n_rows: int
    n_members: int
    width: int
    batch_size: int
    steps_per_epoch: int
    max_epochs: int | None
    learning_rate: float
    # The deviations of the noise injected in training, per unit of root held-out error.
    hidden_noise: float
    input_noise: float
    # Then all the rows train, for this share of the steps and at this share of the learning rate.
    refit_share: float = 0.25
    refit_rate: float = 0.4
    # Below one, as an average of members wants less weight decay than a lone member does.
    decay_factor: float = 0.6

    @property
    def n_steps(self) -> int:
        """The most steps while the members hold rows out."""
        if self.max_epochs:
            return self.max_epochs * self.steps_per_epoch
        return round(13 * math.sqrt(self.n_rows))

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
    lr: float | None,
) -> Recipe:
    """Fill in the settings that the user left open."""
    small = n_rows < 3000
    # Batches and steps both grow as the root of the rows, so most tables get 26 epochs.
    least, rate = (64, 0.2) if classifier else (96, 0.15)  # Exact targets want steadier steps.
    batch_size = min(n_rows, max(16 * round(math.sqrt(n_rows) / 8), least), 256)
    width = width or min(max(32 if small else 64, 4 * n_outputs), 128)
    fading = math.sqrt(min(1, _ROWS_AT_FULL_NOISE / n_rows))
    return Recipe(
        n_rows=n_rows,
        n_members=n_members or (6 if small else 5),
        width=width,
        batch_size=batch_size,
        steps_per_epoch=math.ceil(n_rows / batch_size),
        max_epochs=max_epochs,
        learning_rate=lr or rate / math.sqrt(max(width, 32)),  # A wider layer sums more updates.
        hidden_noise=0.3 if classifier else 0.0,
        input_noise=(0.25 if classifier else 0.1) * fading,
    )
