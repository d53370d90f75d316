"""Autoscaling. Each worker says how many workers its load needs, and Serve runs their sum."""

from typing import Any

from ray.serve.config import AutoscalingConfig, AutoscalingContext, AutoscalingPolicy

from cluster.config.settings import Config
from workers.protocol.messages import Role, WorkerStatus

DEMAND = "demand"
LOOK_BACK_S = 15  # it must exceed the 10 s between a replica's reports


def demand(config: Config, role: Role, status: WorkerStatus) -> float:
    """Return how many workers one worker's load calls for."""
    if role == "decode":
        return status.kv_usage / config.target_kv_usage
    # A worker that keeps up has a short queue, but is needed for as long as it has any.
    if not status.queued_tokens:
        return 0.0
    return max(1.0, status.queued_tokens / config.target_queued_tokens)


def total_demand(context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
    """Sum the workers' demands. Serve rounds the sum up, and applies the delays and bounds."""
    demands = (context.aggregated_metrics or {}).get(DEMAND, {})
    if len(demands) < context.current_num_replicas:  # one that is yet to report may be busy
        return max(sum(demands.values()), context.target_num_replicas), {}
    return sum(demands.values()), {}


def replica_options(config: Config, role: Role) -> dict[str, Any]:
    settings = config.roles[role]
    if not settings.autoscales:
        return {"num_replicas": settings.workers}
    autoscaling = AutoscalingConfig(
        min_replicas=settings.workers,
        max_replicas=settings.most_workers,
        upscale_delay_s=config.scale_up_delay_s,
        downscale_delay_s=config.scale_down_delay_s,
        look_back_period_s=LOOK_BACK_S,
        policy=AutoscalingPolicy(policy_function=total_demand),
    )
    return {"autoscaling_config": autoscaling}
