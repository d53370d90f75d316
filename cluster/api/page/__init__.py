"""The live page at `/`. Its files hold no data, so they need no key; `/status` does.

It must work on a phone, and by keyboard alone.
"""

from pathlib import Path

from starlette.responses import Response
from starlette.routing import BaseRoute, Route

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_POLICY = [
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src data:",  # the icon
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # the browser refuses to parse any string as markup
]
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def _route(file: Path) -> Route:
    path = "/" if file.name == "index.html" else f"/page/{file.name}"
    content, media_type = file.read_bytes(), _MEDIA_TYPES[file.suffix]

    async def send(_: object) -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return Route(path, send)


ROUTES: list[BaseRoute] = [
    _route(file) for file in Path(__file__).parent.iterdir() if file.suffix in _MEDIA_TYPES
]
