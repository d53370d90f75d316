import pytest

from tests.support.api import LocalServer


@pytest.fixture
def make_server():
    servers = []

    def make(*arguments, **settings):
        servers.append(LocalServer(*arguments, **settings))
        return servers[-1]

    yield make
    for server in servers:
        server.close()
