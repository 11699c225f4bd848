"""A fixed sample of rows on which training is watched."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sklaplace.nets._tabular.roles import Roles

_LEAST_ROWS, _MOST_ROWS = 1500, 5000


class Probe(NamedTuple):
    """Each sampled row goes to the member that holds it out, and to one that trains on it.

    A row's own difficulty then cancels in the gap between the two.

    Attributes
    ----------
    rows : Tensor of shape (members, r)
    held_out, trained_on : Tensor of shape (members, r)
        Masks. An entry that is in neither only fills its member's line up.
    """

    rows: Tensor
    held_out: Tensor
    trained_on: Tensor

    @classmethod
    def of(cls, roles: Roles) -> "Probe":
        """Sample the held-out rows; or, if there are none, the training rows alone."""
        n_rows, n_tested = roles.trains.shape[1], sum(map(len, roles.tests))
        size = min(max(n_rows // 8, _LEAST_ROWS), _MOST_ROWS)
        if not n_tested:
            mask = roles.trains[:, :: math.ceil(n_rows / size)]
            rows = torch.arange(0, n_rows, math.ceil(n_rows / size), device=mask.device)
            return cls(rows.expand_as(mask), ~mask, mask)
        held = [test[: math.ceil(len(test) * size / n_tested)] for test in roles.tests]
        trainers = torch.cat([roles.next_trainer(member, own) for member, own in enumerate(held)])
        trained = [torch.cat(held)[trainers == member] for member in range(len(held))]
        lines = [torch.cat(pair) for pair in zip(held, trained, strict=True)]
        rows = pad_sequence(lines, batch_first=True)
        places = torch.arange(rows.shape[1], device=rows.device)
        held_out, used = (places < rows.new_tensor([[len(x)] for x in it]) for it in (held, lines))
        return cls(rows, held_out, used & ~held_out)
