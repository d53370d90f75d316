"""The live page at `/`."""

from starlette.routing import BaseRoute

ROUTES: list[BaseRoute] = []
