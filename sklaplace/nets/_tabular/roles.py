"""Which member trains on which rows, and which one is tested on them."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sklaplace._data.duplicates import Duplicates
from sklaplace._data.holdout import Folds, are_folds
from sklaplace._data.splits import equal_folds

_MIN_FOLDS = 5
_MOST_TESTED = 10_000
_LEAST_PROBED, _MOST_PROBED, _MOST_OF_RARE = 1500, 5000, 50_000


class Roles(NamedTuple):
    """``trains`` is a ``(members, rows)`` mask, and ``tests`` has each member's held-out rows."""

    trains: Tensor
    tests: list[Tensor]

    @classmethod
    def without_tests(cls, targets: Tensor, n_members: int) -> "Roles":
        """Let every member train on every row."""
        trains = targets.new_ones((n_members, len(targets)), dtype=torch.bool)
        return cls(trains, [targets.new_zeros(0, dtype=torch.int64)] * n_members)

    @classmethod
    def at_random(cls, targets: Tensor, copies: Duplicates, n_members: int) -> "Roles":
        """Give each member a fold to leave out."""
        folds = equal_folds(targets, copies, n_members)
        trains = folds.new_ones((n_members, len(targets)), dtype=torch.bool)
        return cls(trains.scatter_(1, folds, False), list(folds))

    @classmethod
    def of_splits(cls, splits: Folds, targets: Tensor, n_members: int) -> "Roles":
        """Deal the splits out in turn or, unless they are folds, to the last members alone."""
        every, device = np.arange(len(targets)), targets.device
        if not are_full_folds(splits, len(every)):
            splits = [(every, every[:0])] * (n_members - len(splits)) + splits
        trains, tests = np.zeros((n_members, len(every)), bool), []
        for member in range(n_members):
            train, test = splits[member % len(splits)]
            trains[member, train] = True
            tests.append(torch.tensor(np.random.default_rng(0).permutation(test), device=device))
        return cls(torch.tensor(trains, device=device), tests)

    def sample(self) -> list[tuple[int, Tensor]]:
        """Return a member for each distinct fold, with as many of its rows as tuning can use."""
        first = {int(rows[0]): (m, rows) for m, rows in enumerate(self.tests) if len(rows)}
        share = _MOST_TESTED / max(sum(len(rows) for _, rows in first.values()), 1)
        return [(m, rows[: math.ceil(share * len(rows))]) for m, rows in first.values()]

    def next_trainer(self, member: int, rows: Tensor) -> Tensor:
        """Return, for each row, the first member after ``member`` that trains on it."""
        after = self.trains[:, rows].roll(-member, 0).byte().argmax(0)
        return (member + after) % len(self.trains)


def count_members(n_asked: int, splits: Folds, n_rows: int) -> int:
    """Return how many to train. Those beyond ``n_asked`` are companions, there only to be tested.

    Members that each leave out a fold have seen most of the rows, and catch up on the rest at the
    end. One that has seen only the past would not, so under such splits the companions do all the
    holding out, and the others train on all the rows from the start.
    """
    if not splits:
        return max(n_asked, _MIN_FOLDS)
    return max(n_asked, len(splits)) if are_full_folds(splits, n_rows) else n_asked + len(splits)


def are_full_folds(splits: Folds, n_rows: int) -> bool:
    """Tell whether the splits are at least three folds, of all the rows."""
    return len(splits) > 2 and sum(map(len, splits[0])) == n_rows and are_folds(splits)


class Probe(NamedTuple):
    """A fixed sample of rows on which training is watched.

    Each row goes to the member that holds it out, and to one that trains on it.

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
    def of(cls, roles: Roles, worth: float = 1.0) -> "Probe":
        """Sample the held-out rows; or, if there are none, the training rows alone.

        Rows that are ``worth`` little each, as where events are rare, make a larger sample.
        """
        n_rows, n_tested = roles.trains.shape[1], sum(map(len, roles.tests))
        size = min(min(max(n_rows // 8, _LEAST_PROBED), _MOST_PROBED) / worth, _MOST_OF_RARE)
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
