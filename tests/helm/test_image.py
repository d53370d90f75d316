"""The Dockerfile against the code and the chart. No test builds an image."""

import re
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement

from tests.support.chart import CHART

DOCKERFILE = (CHART.parent / "Dockerfile").read_text()
ARGS = dict(re.findall(r"^ARG (\w+)=(.*)$", DOCKERFILE, re.M))
PROJECT = tomllib.loads((CHART.parent / "pyproject.toml").read_text())["project"]
VALUES = yaml.safe_load((CHART / "values.yaml").read_text())


def test_the_versions_agree():
    wanted = map(Requirement, PROJECT["dependencies"] + PROJECT["optional-dependencies"]["cuda"])
    allowed = {requirement.name: requirement.specifier for requirement in wanted}
    assert ARGS["TORCH_VERSION"] in allowed["torch"]
    assert ARGS["FLASHINFER_VERSION"] in allowed["flashinfer-python"]
    assert ARGS["RAY_VERSION"] in allowed["ray"]
    assert ARGS["RAY_VERSION"] == VALUES["image"]["rayVersion"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == PROJECT["version"]


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_the_image_has_the_user_of_the_chart(target):
    (stage,) = re.findall(rf"^FROM \S+ AS {target}$(.*?)(?=^FROM|\Z)", DOCKERFILE, re.M | re.S)
    user = "{runAsUser}:{runAsGroup}".format(**VALUES["podSecurityContext"])
    assert re.findall(r"^USER (.*)$", stage, re.M) == [user]
