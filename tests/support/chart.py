"""The Helm chart, as `helm template` renders it."""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from tests.support.requirements import require

CHART = Path(__file__).parents[2] / "helm"

Manifest = dict[str, Any]
Values = str | Path | Mapping[str, Any]


class HelmError(Exception):
    pass


def helm(*arguments: str | Path) -> str:
    require(shutil.which("helm"), "helm is not on PATH")
    run = subprocess.run(["helm", *arguments], capture_output=True, text=True)
    if run.returncode:
        raise HelmError(run.stderr + run.stdout)
    return run.stdout


@contextmanager
def values_flags(values: Iterable[Values]) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        flags = []
        for index, layer in enumerate(values):
            if isinstance(layer, Mapping):
                path = Path(folder, f"{index}.json")
                path.write_text(json.dumps(layer))
                layer = path
            flags += ["--values", str(layer)]
        yield flags


def render(*values: Values, release: str = "baton") -> list[Manifest]:
    """Each of `values` is the path of a values file, or a dict. Later ones win."""
    with values_flags(values) as flags:
        text = helm("template", release, CHART, *flags)
    return [manifest for manifest in yaml.safe_load_all(text) if manifest]


def only(manifests: list[Manifest], kind: str) -> Manifest:
    (manifest,) = (manifest for manifest in manifests if manifest["kind"] == kind)
    return manifest


def ray_service(manifests: list[Manifest]) -> Manifest:
    return only(manifests, "RayService")


def serve_config(manifests: list[Manifest]) -> dict[str, Any]:
    return yaml.safe_load(ray_service(manifests)["spec"]["serveConfigV2"])


def groups(manifests: list[Manifest]) -> dict[str, dict[str, Any]]:
    """The spec of the head and of each worker group, by name."""
    cluster = ray_service(manifests)["spec"]["rayClusterConfig"]
    workers = {group["groupName"]: group for group in cluster["workerGroupSpecs"]}
    return {"head": cluster["headGroupSpec"], **workers}
