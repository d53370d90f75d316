import pytest

from tests.support.api import LocalServer


@pytest.fixture(scope="module")
def server(tiny):
    server = LocalServer(tiny("neo-24"))
    yield server
    server.close()


@pytest.fixture
def api(server):
    yield server
    server.wait_until_clean()


@pytest.fixture
def make_server():
    servers = []

    def make(*arguments, **settings):
        servers.append(LocalServer(*arguments, **settings))
        return servers[-1]

    yield make
    for server in servers:
        server.close()
