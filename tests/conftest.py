import os

import pytest

os.environ["UCX_NET_DEVICES"] = "lo"
os.environ["FLASHINFER_USE_CUDA_NORM"] = "1"
pytest.register_assert_rewrite("tests.support", "tests.sim")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random model, by name."""
    from tests.support.models import TinyModels

    return TinyModels(tmp_path_factory.mktemp("models"))


@pytest.fixture
def make_rig(tiny):
    from tests.support.rig import Rig

    rigs = []

    def make(model="neo-24", **options):
        rigs.append(Rig(tiny(model), **options))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.close()
