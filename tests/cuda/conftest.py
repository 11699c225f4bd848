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
