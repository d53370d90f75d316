"""Load adds workers of each role, and its end drains them."""

from cluster.cli.bench.outcome import BenchRequest
from tests.load.deployment import KEY, assert_all_right, eventually, is_long
from tests.load.traffic import FIELDS, Traffic
from tests.support.models import prompt_of

VALUES = {
    "prefill": {"maxReplicas": 2},
    "decode": {"maxReplicas": 2},
    "baton": {
        "target_queued_tokens": 500,
        "target_kv_usage": 0.04,  # 655 of its tokens
        "scale_up_delay_s": 0,
        "scale_down_delay_s": 0,
    },
}


@is_long
def test_load_scales_each_role_up_and_its_end_scales_them_down(deployment):
    deployment.install(VALUES, first=["prefill", "decode"])
    api, nodes = deployment.api, deployment.nodes
    first = {worker["id"] for worker in api.workers()}
    long_prompts = deployment.answer_alone(
        [BenchRequest(prompt_of(400, n), 1, FIELDS) for n in range(8)]
    )
    long_answers = deployment.answer_alone([BenchRequest(prompt_of(8), 250, FIELDS)])

    def replicas():
        return [len(nodes.replicas(role)) for role in ("prefill", "decode")]

    def new_workers_have_traffic():
        new = [worker for worker in api.workers() if worker["id"] not in first]
        return len(new) == 2 and new[0]["kv_bytes_sent"] and new[1]["generated_tokens"]

    assert replicas() == [1, 1]
    nodes.start("spare", "prefill", "decode")
    with (
        Traffic([api.url], KEY, long_prompts, streams=8) as prefilling,
        Traffic([api.url], KEY, long_answers, streams=12) as decoding,
    ):
        eventually(new_workers_have_traffic)
    assert first < {worker["id"] for worker in api.workers()}
    # Two streams need only one decode worker, but the router gives one to each.
    with Traffic([api.url], KEY, long_answers, streams=2) as trickle:
        eventually(lambda: replicas() == [1, 1])
    for traffic in prefilling, decoding, trickle:
        assert_all_right(traffic)
    api.wait_until_clean(workers=2)
