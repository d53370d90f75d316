"""The Ray Serve application: `cluster.app:build`, for `serve run` and RayService."""

import os
from collections.abc import Mapping
from typing import Any

import ray
from ray import serve

from cluster.config import Config, parse_config
from cluster.serve.deployments import Ingress, PortUse, Supervisor
from cluster.serve.resources import Resources, allot

# Serve's own default is 5, and each open stream is a request.
MAX_OPEN_REQUESTS = 100_000
HEALTH_CHECK_PERIOD_S = 0.5
EXIT_MARGIN_S = 5


def build(args: Mapping[str, Any]) -> serve.Application:
    """`args` are the keys of a config file. With a `port`, the ingress also listens there."""
    config = parse_config(args)
    return application(config, "shared" if "port" in config.model_fields_set else None)


def application(
    config: Config, port_use: PortUse, ingress_node: str | None = None
) -> serve.Application:
    allotment = allot(config, _nodes())
    worker = config.worker.model_copy(update={"device": allotment.device})
    bundle = {"GPU": allotment.gpus} if allotment.gpus else {"CPU": allotment.cpus}
    workers = [
        serve.deployment(
            Supervisor,
            name=role,
            num_replicas=replicas,
            ray_actor_options={"num_cpus": 0},
            placement_group_bundles=[bundle],
            health_check_period_s=HEALTH_CHECK_PERIOD_S,
            graceful_shutdown_wait_loop_s=0,  # it has no requests of its own
            graceful_shutdown_timeout_s=config.drain_timeout_s + EXIT_MARGIN_S,
            max_constructor_retry_count=1,
        ).bind(worker, allotment, role)
        for role, replicas in {"prefill": config.prefill, "decode": config.decode}.items()
        if replicas
    ]
    placement = {"label_selector": {"ray.io/node-id": ingress_node}} if ingress_node else {}
    return serve.deployment(
        Ingress,
        name="ingress",
        ray_actor_options={"num_cpus": 0, **placement},
        max_ongoing_requests=MAX_OPEN_REQUESTS,
        health_check_period_s=HEALTH_CHECK_PERIOD_S,
        graceful_shutdown_timeout_s=config.drain_timeout_s + EXIT_MARGIN_S,
        max_constructor_retry_count=1,
    ).bind(config, port_use, *workers)


def _nodes() -> list[Resources]:
    if ray.is_initialized():
        return [node["Resources"] for node in ray.nodes() if node["Alive"]]
    # `serve run` builds the application before it connects.
    import torch

    return [{"CPU": len(os.sched_getaffinity(0)), "GPU": torch.cuda.device_count()}]
