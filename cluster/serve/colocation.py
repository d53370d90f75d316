"""The default for GPUs that hold one worker but not two: that worker serves colocated.

Two workers on one GPU would each keep a copy of the weights, and take turns on it.
"""

from collections.abc import Callable, Sequence

from cluster.config.settings import Config
from cluster.serve.resources import Resources, workers_fit


def colocates_by_default(config: Config, nodes: Callable[[], Sequence[Resources]]) -> bool:
    """True if the default prefill worker is dropped. `nodes` is called only if GPUs decide."""
    if config.device == "cpu" or _chooses_its_workers(config):
        return False
    gpus = [int(node.get("GPU", 0)) for node in nodes()]
    if not any(gpus):  # the workers run on cores, or an autoscaler will bring a GPU for each
        return False
    prefill, decode = config.roles["prefill"].tp_size, config.roles["decode"].tp_size
    return workers_fit([decode], gpus) and not workers_fit([prefill, decode], gpus)


def colocated(config: Config) -> Config:
    return config.model_copy(update={"prefill": 0})


def colocation_notice(config: Config) -> str:
    """Tells the operator that `config` was colocated by default, and how to split."""
    ranks = config.roles["decode"].tp_size
    if ranks == 1:
        return (
            "Serving colocated: the GPUs hold one worker, so it does both prefill and decode.\n"
            "To split them all the same, give --prefill 1."
        )
    return (
        f"Serving colocated: the GPUs hold one worker of {ranks} ranks, so it does both prefill"
        " and decode.\n"
        "To split them, give --prefill 1 with more GPUs or a lower --tensor-parallel."
    )


def _chooses_its_workers(config: Config) -> bool:
    """True if a count was given, or a setting that only a prefill worker can heed."""
    has_count = {"prefill", "decode", "max_prefill", "max_decode"} & config.model_fields_set
    for_prefill = (
        config.prefill_tensor_parallel,
        config.prefill_gpus,
        config.prefill_cpus,
        config.prefill_resource,
        config.adaptive_roles,
        config.disaggregate == "always",
        "target_queued_tokens" in config.model_fields_set,
    )
    return bool(has_count) or any(for_prefill)
