from functools import cache
from pathlib import Path

import pytest

from tests.support.chart import CHART, render

VALUES_FILES = [
    CHART / "values.yaml",
    *sorted(CHART.glob("examples/*.yaml")),
    Path(__file__).with_name("everything.yaml"),
]
_render = cache(render)


@pytest.fixture(params=VALUES_FILES, ids=lambda path: path.stem)
def manifests(request):
    """Of the defaults, of each example, and with everything turned on."""
    return _render(request.param)


@pytest.fixture
def everything():
    return _render(VALUES_FILES[-1])
