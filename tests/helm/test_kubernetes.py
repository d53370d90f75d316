"""The chart before a real API server, with KubeRay's CRDs from the folder $BATON_CRDS."""

import json
import os
import shutil
from copy import deepcopy
from pathlib import Path

import pytest
import yaml

from tests.helm.api_server import PROGRAMS, RefusedError, running_api_server
from tests.support.chart import CHART, groups, helm, only, ray_service, render, serve_config
from tests.support.requirements import require

SETUP = """
- apiVersion: v1
  kind: Namespace
  metadata: {name: baton, labels: {pod-security.kubernetes.io/enforce: restricted}}
- {apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: nvidia}, handler: nvidia}
"""


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    for program in "helm", *PROGRAMS:
        require(shutil.which(program), f"{program} is not on PATH")
    folder = os.environ.get("BATON_CRDS")
    crd = Path(folder or "", "ray.io_rayservices.yaml")
    require(folder and crd.is_file(), f"BATON_CRDS names no folder with KubeRay's {crd.name}")
    with running_api_server(tmp_path_factory.mktemp("kubernetes")) as server:
        server.kubectl("create", f"--filename={crd}")
        server.kubectl("create", "--filename=-", manifests=yaml.safe_load(SETUP))
        server.wait_for("get", "rayservices")
        yield server


def pods(manifests):
    """A CRD checks only a template's types. A real pod must also make sense, and be admitted."""
    return [
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": group["template"]["metadata"] | {"name": name},
            "spec": deepcopy(group["template"]["spec"]),
        }
        for name, group in groups(manifests).items()
    ]


def test_all_is_accepted_in_a_restricted_namespace(kubernetes, manifests):
    # The Prometheus operator's CRD is not at hand, so no server has seen the PodMonitor.
    objects = [manifest for manifest in manifests if manifest["kind"] != "PodMonitor"]
    objects += pods(manifests)
    assert len(kubernetes.admit(objects)) == len(objects)


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ('"readinessProbe"', '"readynessProbe"', "unknown field .*readynessProbe"),
        ('"minReplicas": 0', '"minReplicas": "none"', "minReplicas.* must be of type integer"),
        ('"mode": "token"', '"mode": "tokens"', 'Unsupported value: "tokens"'),
    ],
)
def test_a_fault_in_the_ray_service_is_refused(kubernetes, everything, right, wrong, complaint):
    spoilt = json.loads(json.dumps(ray_service(everything)).replace(right, wrong))
    with pytest.raises(RefusedError, match=complaint):
        kubernetes.admit([spoilt])


def test_a_fault_in_a_built_in_kind_is_refused(kubernetes, everything):
    service = deepcopy(only(everything, "Service"))
    service["spec"]["selectors"] = service["spec"].pop("selector")
    with pytest.raises(RefusedError, match=r"unknown field .*selectors"):
        kubernetes.admit([service])


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"podSecurityContext": {"runAsUser": 0}}, "violates PodSecurity"),
        ({"decode": {"resources": {"limits": {"cpu": 1}}}}, "less than or equal to cpu limit"),
    ],
)
def test_a_fault_in_a_pod_is_refused(kubernetes, values, complaint):
    with pytest.raises(RefusedError, match=complaint):
        kubernetes.admit(pods(render(values)))


def test_helm_installs_and_upgrades(kubernetes):
    flags = f"--kubeconfig={kubernetes.kubeconfig}", "--set=model=org/model"
    assert "http://chat.baton:8000/v1" in helm("install", "chat", CHART, *flags)
    helm("upgrade", "chat", CHART, *flags, "--set=decode.replicas=3,prefill.replicas=0")
    stored = json.loads(kubernetes.kubectl("get", "rayservice/chat", "--output=json"))
    (application,) = serve_config([stored])["applications"]
    assert (application["args"]["model"], application["args"]["prefill"]) == ("org/model", 0)
    assert {"name": "decode", "num_replicas": 3} in application["deployments"]
