"""Whatever happens to a cache's folder or to those who share it, the worst is training again."""

import errno
import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

import joblib
import pytest
import torch
from numpy.testing import assert_array_equal
from skorch import NeuralNet

from sklaplace import LaplaceClassifier
from sklaplace._training.seeding import seeded
from tests.support import make_data, make_net

X, y = make_data()

# A forked process starts at once. Other tests may have left threads, which it does not use.
forks = pytest.mark.skipif(
    not hasattr(os, "fork") or torch.cuda.is_available(),
    reason="needs fork, which torch's autograd refuses once it has threads for a GPU",
)
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")


def probabilities(memory):
    return LaplaceClassifier(make_net(), memory=memory).fit(X, y).predict_proba(X)


@pytest.fixture(scope="module")
def expected():
    return probabilities(None)


def in_processes(count, work):
    """Return the exit codes of so many processes, which all do the work at once."""
    processes = [multiprocessing.get_context("fork").Process(target=work) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
        process.kill()
    return [process.exitcode for process in processes]


def entries(folder):
    return list(folder.glob("sklaplace/[!.]*"))


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:-9], lambda b: b[:-200] + bytes(8) + b[-192:]],
    ids=["emptied", "truncated", "overwritten"],
)
def test_a_damaged_entry_is_made_again(damage, expected, trainings, tmp_path):
    memory = joblib.Memory(tmp_path, verbose=0)
    probabilities(memory)
    for entry in entries(tmp_path):
        entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        assert_array_equal(probabilities(memory), expected)
    assert len(trainings) == 2


def test_a_full_disk_is_left_no_fuller(expected, trainings, tmp_path, monkeypatch):
    write = Path.write_bytes

    def fill(path, content):
        write(path, content[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill)
    for _ in range(2):
        assert_array_equal(probabilities(tmp_path), expected)
    assert len(trainings) == 2
    assert not any(path.is_dir() or path.stat().st_size for path in tmp_path.glob("sklaplace/*"))


def test_a_read_only_disk_still_serves_what_it_has(expected, trainings, tmp_path, monkeypatch):
    probabilities(tmp_path)
    opened = Path.open

    def refuse(*args, **kwargs):  # Permissions would not stop the superuser.
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(os, "mkdir", refuse)
    monkeypatch.setattr(
        Path, "open", lambda p, mode="r", **k: refuse() if "w" in mode else opened(p, mode, **k)
    )
    for folder, count in ((tmp_path, 1), (tmp_path / "new", 2)):
        assert_array_equal(probabilities(folder), expected)
        assert len(trainings) == count


@forks
def test_a_process_killed_while_it_writes_leaves_no_entry_and_no_lock(
    expected, trainings, tmp_path
):
    def work():
        def die(path, content):
            with path.open("wb", buffering=0) as file:
                file.write(content[:100])
            os.kill(os.getpid(), signal.SIGKILL)

        Path.write_bytes = die
        probabilities(tmp_path)

    assert in_processes(1, work) == [-signal.SIGKILL]
    assert not entries(tmp_path)
    for _ in range(2):
        assert_array_equal(probabilities(tmp_path), expected)
    assert len(trainings) == 1


@forks
def test_two_processes_at_once_train_once(expected, tmp_path):
    together = multiprocessing.get_context("fork").Barrier(2)

    def work():
        fit_loop = NeuralNet.fit_loop

        def slow(*args, **kwargs):
            (tmp_path / f"{os.getpid()}.trained").touch()
            time.sleep(0.5)
            return fit_loop(*args, **kwargs)

        NeuralNet.fit_loop = slow
        together.wait(30)
        assert_array_equal(probabilities(tmp_path), expected)

    assert in_processes(2, work) == [0, 0]
    assert len(list(tmp_path.glob("*.trained"))) == 1


@forks
def test_a_child_forked_while_another_thread_trains_can_train():
    started, done = threading.Event(), threading.Event()

    def train():
        with seeded(0):
            started.set()
            done.wait(90)

    (thread := threading.Thread(target=train)).start()
    started.wait()
    codes = in_processes(1, lambda: probabilities(None))
    done.set()
    thread.join()
    assert codes == [0]
