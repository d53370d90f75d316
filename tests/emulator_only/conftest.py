import pytest

from tests.emulated_gpu.checks import emulator, no_violations
from tests.gpu.device import IS_EMULATED


@pytest.fixture(scope="package", autouse=True)
def gpu():
    if not IS_EMULATED:
        pytest.skip("the emulator cannot share a process with a real GPU")
    with emulator():
        yield


@pytest.fixture(autouse=True)
def checks(gpu, short_collections):
    with no_violations():
        yield
