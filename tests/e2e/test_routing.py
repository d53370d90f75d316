"""Two prefill workers on a live cluster, each with a cache too small for all that is asked."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.server import serving
from tests.support.api import Api, cached_tokens
from tests.support.clusters import Steadier
from tests.support.models import prompt_of

FLAGS = "--device", "cpu", "--dtype", "float32", "--prefill", "2", "--disaggregate", "always"


@pytest.fixture(scope="module")
def api(tiny, tmp_path_factory):
    env = Steadier(tmp_path_factory.mktemp("steadier")).env
    tiers = "--kv-cache-tokens", "4096", "--host-cache-gib", "0.25"
    with serving(tiny("neo-long"), *FLAGS, *tiers, env=env) as server:
        yield Api(server.port, tiny("neo-long"), size=3)


def prefilled(api):
    return [worker["prefilled_tokens"] for worker in api.workers("prefill")]


def assert_shared(api, before):
    shares = [after - earlier for after, earlier in zip(prefilled(api), before, strict=True)]
    print(f"The prefill workers computed {shares} tokens.")
    assert min(shares) >= 0.25 * sum(shares)


def even_out(api, seed):
    """The router makes up for uneven recent work, so an earlier test's would skew the shares."""
    for number in range(32):  # an earlier test that passed left them at most 30 requests apart
        api.complete(prompt_of(200, ("even", seed, number)), max_tokens=2)


def test_a_burst_on_one_system_prompt_spreads(api):
    system, before = prompt_of(64, "burst"), prefilled(api)
    with ThreadPoolExecutor(60) as pool:
        prompts = [system + prompt_of(100, seed) for seed in range(60)]
        answers = list(pool.map(lambda prompt: api.complete(prompt, max_tokens=2), prompts))
    api.assert_same(answers[-1])
    assert sum(cached_tokens(answer) == 64 for answer in answers) >= 55
    assert_shared(api, before)


@pytest.mark.parametrize("clients", [1, 2])
def test_interleaved_conversations_hit_what_they_could_and_share_the_workers(api, clients):
    even_out(api, clients)
    system, before = prompt_of(64, clients), prefilled(api)
    histories = [system] * 12
    hit = possible = 0
    with ThreadPoolExecutor(clients) as pool:
        for turn in range(4):
            prompts = [h + prompt_of(200, (clients, turn, n)) for n, h in enumerate(histories)]
            answers = list(pool.map(lambda prompt: api.complete(prompt, max_tokens=8), prompts))
            hit += sum(cached_tokens(answer) for answer in answers)
            # The last token of an answer has no KV, and someone must compute the system prompt.
            possible += sum((len(h) - 1) // 16 * 16 for h in histories) if turn else 11 * 64
            histories = [
                p + a["choices"][0]["token_ids"] for p, a in zip(prompts, answers, strict=True)
            ]
    for answer in answers[::3]:
        api.assert_same(answer)
    print(f"The conversations hit {hit / possible:.1%} of what they could.")
    assert hit >= 0.95 * possible
    assert_shared(api, before)
    assert any(pool["cached"] for worker in api.workers() for pool in worker["host_pools"])
    api.wait_until_clean()
