import contextlib

import pytest

from tests.load.deployment import Deployment
from tests.load.network import Network, can_make_hosts
from tests.support.requirements import require


@pytest.fixture
def deployment(tiny, tmp_path):
    """Each node's Ray logs are in a folder of `tmp_path`."""
    require(can_make_hosts(), "making hosts needs root, iproute2, util-linux and /dev/net/tun")
    with Network() as network:
        deployment = Deployment(network, tmp_path, tiny("neo-24"))
        with contextlib.closing(deployment.nodes):
            yield deployment
