"""What a Serve config overrides in an application, which Serve does not tell its builder."""

from collections.abc import Mapping
from typing import Any

import ray
from ray.serve.context import _get_global_client


def overridden_deployments(args: Mapping[str, Any]) -> set[str]:
    """The names under `deployments` in the Serve config that is being built with these `args`.

    Serve's controller stores a config before it has it built. The builder is not told the
    application's name, so the arguments identify it.
    """
    if not ray.is_initialized():
        return set()
    client = _get_global_client(raise_if_no_controller_running=False)
    if client is None:
        return set()
    applications = client.get_serve_details()["applications"].values()
    configs = [application.get("deployed_app_config") or {} for application in applications]
    return {
        deployment["name"]
        for config in configs
        if config.get("args") == args
        for deployment in config.get("deployments", [])
    }
