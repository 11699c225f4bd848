"""When training is checked, and when it has gone on long enough."""

from torch import Tensor, stack

from sklaplace._network.adam import HELD_SHARE

_N_CHECKS, _FEWEST_STEPS_PER_CHECK = 20, 10
#: Looks for a plateau while the rate is held. The first third of them cannot end training.
_N_LOOKS, _FEWEST_STEPS_PER_LOOK = 18, 15
_FLAT = 0.025


class TrainingSchedule:
    """A training of ``n_steps``, over which the learning rate warms up, holds and falls.

    One that is ``elastic`` lets it fall sooner if the held-out loss has stayed within 2.5% for the
    latter half of the steps so far. A short training cannot tell that from chance, and runs on.
    """

    def __init__(self, n_steps: int, steps_per_epoch: int = 1, *, elastic: bool = False) -> None:
        self.n_steps, self._per_epoch = n_steps, steps_per_epoch
        per_look = int(HELD_SHARE * n_steps / _N_LOOKS)
        watches = elastic and per_look >= _FEWEST_STEPS_PER_LOOK
        self._looks = range(per_look, per_look * _N_LOOKS, per_look) if watches else range(0)
        self._losses: list[Tensor] = []

    def checks_after(self, n_done: int) -> bool:
        """Tell whether the regularisation is to be re-estimated now."""
        interval = max(_FEWEST_STEPS_PER_CHECK, self.n_steps // _N_CHECKS)
        if 2 * interval > self._per_epoch:  # Then one reading serves the check and the epoch.
            interval = self._per_epoch * round(interval / self._per_epoch)
        return n_done % interval == 0

    def looks_after(self, n_done: int) -> bool:
        """Tell whether it wants to ``note`` the held-out loss now."""
        return n_done in self._looks

    def note(self, n_done: int, loss: Tensor) -> None:
        """Take each target's held-out loss, and shorten training if none is moving."""
        self._losses.append(loss)
        least, most = stack(self._losses[(len(self._losses) - 1) // 2 :]).aminmax(dim=0)
        if 3 * len(self._losses) >= _N_LOOKS and bool((most < (1 + _FLAT) * least).all()):
            self.n_steps, self._looks = round(n_done / HELD_SHARE), range(0)
