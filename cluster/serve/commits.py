"""How the replicas of an application agree on hub commits, in the key-value store of Ray's GCS."""

import json

from ray import serve
from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put

from cluster.config import Config
from cluster.serve.revisions import hub_models, pin_models
from workers.models import hub

_NAMESPACE = "baton-commits"

Commits = dict[str, str]  # by NAME@REVISION


def pin_for_application(config: Config, build_id: str) -> Config:
    """The first replica of a build asks the hub. All others, however late, take its answer."""
    wanted = {(name, revision) for _, name, revision in hub_models(config)}
    commits = _agree_on_commits(wanted, build_id) if wanted else {}
    return pin_models(config, lambda name, revision: commits[f"{name}@{revision}"])


def _agree_on_commits(wanted: set[tuple[str, str]], build_id: str) -> Commits:
    app = serve.get_replica_context().app_name
    build_key, latest_key = f"build/{build_id}", f"latest/{app}"
    if commits := _get(build_key):
        return commits
    # An update replaces replicas a few at a time, so it must keep the commits of the others.
    inherited = _get(latest_key) if _has_started_replicas(app) else {}
    for name, revision in wanted:
        key = f"{name}@{revision}"
        commits[key] = inherited.get(key) or hub.resolve_commit(name, revision)
    proposal = json.dumps(commits)
    was_beaten = _internal_kv_put(build_key, proposal, overwrite=False, namespace=_NAMESPACE)
    if not was_beaten:
        _internal_kv_put(latest_key, proposal, namespace=_NAMESPACE)
    return _get(build_key)


def _get(key: str) -> Commits:
    return dict(json.loads(_internal_kv_get(key, namespace=_NAMESPACE) or "{}"))


def _has_started_replicas(app: str) -> bool:
    deployments = serve.status().applications[app].deployments.values()
    return any(state != "STARTING" for each in deployments for state in each.replica_states)
