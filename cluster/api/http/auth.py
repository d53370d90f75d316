"""The API key."""

import hmac

from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.api.protocol.errors import ApiError


class RequireKey:
    """Middleware that answers 401 to a request without the key, before its body is read."""

    def __init__(self, app: ASGIApp, key: SecretStr) -> None:
        self._app = app
        self._key = key.get_secret_value().encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(token.strip().encode(), self._key):
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
            raise ApiError(None, message, status=401)
        await self._app(scope, receive, send)
