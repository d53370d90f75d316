"""The nodes that an application is built for."""

import os

import ray
from ray._private.worker import global_worker

from cluster.serve.resources import Resources
from workers.config.errors import StartupError

# The chart gives its pods the first. Where KubeRay would not replace them, it gives the second to
# the Serve config.
POD_SPEC_VARIABLE = "BATON_CLUSTER_SPEC"
EXPECTED_SPEC_VARIABLE = "BATON_EXPECTED_CLUSTER_SPEC"


def cluster_nodes() -> list[Resources]:
    """The resources of each live node."""
    if not ray.is_initialized() and os.environ.get("RAY_ADDRESS"):
        ray.init()
    if ray.is_initialized():
        return [node["Resources"] for node in ray.nodes() if node["Alive"]]
    import torch  # with no cluster to join, Serve starts one on this machine

    return [{"CPU": len(os.sched_getaffinity(0)), "GPU": torch.cuda.device_count()}]


def is_building_serve_config() -> bool:
    """True in the task that Serve's controller starts, as soon as the head alone is up."""
    return bool(global_worker.mode == ray.WORKER_MODE)


def require_expected_pods() -> None:
    """Raise if the Serve config was written for other pods than these.

    A build that fails leaves the running replicas alone, and shows in the RayService.
    """
    expected = os.environ.get(EXPECTED_SPEC_VARIABLE)
    if expected and expected != os.environ.get(POD_SPEC_VARIABLE):
        raise StartupError(
            "this Serve config is for other pods, and `upgrade.strategy: None` has kept the old"
            " ones. Delete their RayCluster to finish the upgrade"
        )
