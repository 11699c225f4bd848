import sys

import pytest
from torch import nn


@pytest.fixture(scope="module", autouse=True)
def scattering_to_one_device():
    """The emulator cannot scatter a batch, which for one device is to leave it whole."""

    def whole(self, inputs, kwargs, device_ids):
        assert len(device_ids) == 1
        return (inputs,), (kwargs,)

    with pytest.MonkeyPatch.context() as patch:
        if "fakecuda" in sys.modules:
            patch.setattr(nn.DataParallel, "scatter", whole)
        yield


@pytest.fixture
def chunked():
    """Dask's ``from_array``. A real GPU gets Dask's threads, and the emulator one task at a time.

    Two threads can deadlock the emulator: one holds its mutex and waits for the GIL, while the
    other holds the GIL and waits for the mutex.
    """
    dask = pytest.importorskip("dask")
    with dask.config.set(scheduler="synchronous" if "fakecuda" in sys.modules else "threads"):
        yield pytest.importorskip("dask.array").from_array
