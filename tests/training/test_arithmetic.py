"""Training's thread count belongs to the training thread alone."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from skorch.callbacks import Callback

import sklaplace as sl
from tests.support import make_data, make_net, quick_builtin


def count_in_a_new_thread():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.get_num_threads).result()


@pytest.mark.parametrize(("n_jobs", "own"), [(None, 1), (2, 2)])
def test_a_thread_that_starts_during_training_keeps_the_process_s_count(n_jobs, own):
    seen, before = set(), torch.get_num_threads()

    class Looking(Callback):
        def on_epoch_end(self, net, **kwargs):
            seen.add((torch.get_num_threads(), count_in_a_new_thread()))

    net = quick_builtin(True).set_params(max_epochs=2, n_jobs=n_jobs, callbacks=[Looking()])
    torch.set_num_threads(3)
    try:
        net.fit(*make_data())
        assert seen == {(own, 3)}
        assert torch.get_num_threads() == count_in_a_new_thread() == 3
    finally:
        torch.set_num_threads(before)


def test_work_on_the_cpu_does_not_start_the_cuda_driver(monkeypatch):
    """``is_available`` does, and a process that is forked afterwards cannot use its GPU."""
    callers = []
    monkeypatch.setattr(
        torch.cuda, "is_available", lambda: callers.append(inspect.stack(0)[1].filename)
    )
    X, y = make_data()
    for net in (make_net(), quick_builtin(True)):
        sl.RGPRClassifier(net, memory=None).fit(X, y).predict_proba(X)
    assert [name for name in callers if name.startswith(sl.__path__[0])] == []
