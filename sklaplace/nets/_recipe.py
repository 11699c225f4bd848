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


def choose_recipe(
    n_rows: int,
    n_inputs: int,
    *,
    n_classes: int | None,
    n_members: int | None,
    width: int | None,
    max_epochs: int | None,
) -> Recipe:
    """Fill in the settings that the user left open."""
    batch_size = min(n_rows, 128)
    n_steps = min(int(20 * math.sqrt(n_rows)), 4000)
    if max_epochs is not None:
        n_steps = max_epochs * math.ceil(n_rows / batch_size)
    return Recipe(n_members or 4, width or 48, batch_size, n_steps)
