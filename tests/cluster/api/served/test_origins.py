"""Every route checks the origin, and one that is allowed gets CORS."""

import contextlib
import json

import pytest

from tests.support.api import COMPLETIONS

SITE = "https://app.example"


@pytest.mark.parametrize(
    ("headers", "remedy"),
    [
        ({"Origin": SITE, "Content-Type": "text/plain"}, "--allowed-origins"),
        ({"Host": "evil.example"}, "--allowed-hosts"),
    ],
)
def test_every_route_refuses_and_says_how_to_allow_it(api, headers, remedy):
    for path, body in (COMPLETIONS, {"prompt": "a"}), ("/status", None), ("/metrics", None):
        status, answer = api.call(path, body, headers)
        assert status == 403 and remedy in answer["error"]["message"]


def test_an_allowed_origin_gets_cors_for_its_preflight_its_answers_and_its_errors(api):
    own = api.add_ingress(allowed_origins=[SITE])

    def reply(method, body=None, **headers):
        with contextlib.closing(own.connect()) as connection:
            connection.request(method, COMPLETIONS, body, {"Origin": SITE} | headers)
            response = connection.getresponse()
            response.read()
        assert response.getheader("access-control-allow-origin") == SITE
        return response.status

    asking = {"Access-Control-Request-Method": "POST"}
    assert reply("OPTIONS", **asking, **{"Access-Control-Request-Headers": "authorization"}) == 200
    assert reply("POST", json.dumps({"prompt": "a", "stream": True})) == 200
    assert reply("POST", "{}") == 400
