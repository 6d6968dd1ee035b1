import pytest
import torch

from support.gpu import USES_STAND_IN, open_gpu


@pytest.fixture(autouse=True)
def _needs_a_device():
    if not (USES_STAND_IN or torch.cuda.is_available()):
        pytest.skip("no CUDA device; OPTSTATE_STAND_IN=1 runs this on the stand-in")


@pytest.fixture
def gpu():
    with open_gpu() as device:
        yield device
