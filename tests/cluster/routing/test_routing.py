import random
from collections import Counter

import pytest

from cluster.routing.index import CacheIndex
from kvtransfer.cache_specs import RecurrentStateSpec
from kvtransfer.layout import PoolId
from kvtransfer.prompt import Prompt
from tests.support.dispatching import Cluster
from tests.support.models import prompt_of
from tests.support.views import FULL, WINDOW
from workers.protocol.capacity import Capacity
from workers.protocol.links import Disconnected
from workers.protocol.messages import CacheEvents, Subscribe, WorkerLoad
from workers.protocol.requests import Output, Request, Sample

LARGE = Capacity(16, {FULL: 4096, WINDOW: 4096}, {"target": 4096}, 256, host_blocks=4096)
STATES = PoolId("target", RecurrentStateSpec((1,), 1, 1))
SLOW_LINK = 0.001, 1 / 1e6


def split_cluster(prefill=3, decode=2, disaggregate="always"):
    return Cluster(prefill, decode, disaggregate, LARGE)


def test_a_request_follows_its_cached_prefix_in_both_roles():
    cluster, prefixes = split_cluster(), [prompt_of(1600, seed) for seed in range(6)]
    for prefix in prefixes:
        cluster.store("p2", prefix)
        cluster.store("d1", prefix)
    assert {cluster.place(prefix + prompt_of(50)) for prefix in prefixes} == {("p2", "d1", None)}
    others = [cluster.place(prefix + prompt_of(50), salt="other") for prefix in prefixes]
    assert len(set(others)) > 1 and not any(placed.holder for placed in others)


@pytest.mark.parametrize("lost", [FULL, WINDOW])
def test_a_worker_is_passed_over_unless_its_hit_holds_in_every_window(lost):
    cluster, prompt = split_cluster(), prompt_of(2000)
    cluster.store("p0", prompt)
    cluster.store("p1", prompt[:640])
    assert cluster.place(prompt).prefill == "p0"
    cluster.store("p0", prompt, pools=[lost], present=False)
    placed = cluster.place(prompt)
    assert (placed.prefill, placed.holder) == ("p1", None)


@pytest.mark.parametrize("finish", [False, True], ids=["a burst", "one at a time"])
def test_new_requests_spread_before_any_report(finish):
    cluster = split_cluster()
    places = [cluster.place(prompt_of(100, seed), finish) for seed in range(60)]
    assert Counter(name for place in places for name in place[:2]) == {
        **dict.fromkeys(["p0", "p1", "p2"], 20),
        **dict.fromkeys(["d0", "d1"], 30),
    }


def test_a_large_cluster_spreads_a_burst_and_finds_a_hit_on_a_busier_worker():
    cluster, prompt = split_cluster(40, 40), prompt_of(8000)
    places = [cluster.place(prompt_of(100, seed), finish=False) for seed in range(80)]
    assert set(Counter(name for place in places for name in place[:2]).values()) == {2}
    cluster.measure(link=SLOW_LINK)
    for name in "p7", "d9":
        cluster.store(name, prompt, on_host=name == "p7")
        cluster.report(name, load=WorkerLoad(queued_tokens=2000))
    assert cluster.place(prompt) == ("p7", "d9", None)


def test_a_burst_spreads_under_the_load_of_another_ingress():
    cluster = split_cluster()
    for name in "p0", "p1", "p2":
        cluster.report(name, load=WorkerLoad(queued_tokens=500_000))
    places = Counter(cluster.place(prompt_of(1000, seed), False).prefill for seed in range(30))
    assert set(places.values()) == {10}


@pytest.mark.parametrize("link", [{}, {"link": SLOW_LINK}], ids=["fast link", "slow link"])
def test_hot_spot(link):
    cluster, system = split_cluster(), prompt_of(320)
    cluster.measure(**link)
    cluster.store("p0", system)
    burst = [cluster.place(system + prompt_of(400, seed), finish=False) for seed in range(60)]
    assert max(Counter(placed.prefill for placed in burst).values()) <= (25 if link else 21)

    cluster = split_cluster()
    cluster.measure(**link)
    conversations = [system + prompt_of(400, seed) for seed in range(12)]
    homes = []
    for turn in range(4):
        for number, prompt in enumerate(conversations):
            placed = cluster.place(prompt)
            homes += [placed.prefill] * (turn == 0)
            assert placed.prefill == homes[number] and (turn == 0 or not placed.holder)
            cluster.store(placed.prefill, prompt)
            prompt += prompt_of(100, (turn, number))
    assert min(homes.count(name) for name in ("p0", "p1", "p2")) >= 3


def test_a_long_queue_outweighs_a_hit_and_the_link_decides_between_fetching_and_recomputing():
    cluster, prompts = split_cluster(prefill=2), [prompt_of(2000, seed) for seed in range(2)]
    for prompt in prompts:
        cluster.store("p0", prompt)
    cluster.report("p0", load=WorkerLoad(queued_tokens=50_000))
    assert cluster.place(prompts[0])[::2] == ("p1", "p0")
    cluster.measure(link=SLOW_LINK)
    assert cluster.place(prompts[1])[::2] == ("p1", None)


def test_a_prefix_holder_that_is_deep_in_long_steps_is_not_waited_for():
    cluster, prompt = split_cluster(prefill=2), prompt_of(2000)
    cluster.store("p0", prompt)
    cluster.report("p0", load=WorkerLoad(queued_tokens=50_000, last_step_s=0.5))
    assert cluster.place(prompt)[::2] == ("p1", None)


def test_the_last_answer_is_fetched_from_the_decode_worker_that_made_it():
    cluster, question = split_cluster(), prompt_of(800)
    answered = question + prompt_of(800, seed=1)
    cluster.store("p1", question)
    cluster.store("d1", answered)
    assert cluster.place(answered + prompt_of(500)) == ("p1", "d1", "d1")


def test_the_device_is_preferred_to_the_host_and_the_host_to_nothing():
    cluster, prompts = split_cluster(), [prompt_of(8000, seed) for seed in range(2)]
    for prompt in prompts:
        cluster.store("p1", prompt, on_host=True)
    cluster.store("p2", prompts[0])
    assert [cluster.place(prompt)[::2] for prompt in prompts] == [("p2", None), ("p1", None)]


def test_a_slow_worker_gets_work_in_proportion_and_a_noisy_one_its_full_share():
    cluster = split_cluster()
    cluster.measure()
    cluster.measure("p0", prefill=(0.015, 48e-6, 2e-9))
    one_by_one = Counter(cluster.place(prompt_of(1000, seed)).prefill for seed in range(30))
    assert set(one_by_one.values()) == {10}
    cluster.measure("p0", prefill=(0.04, 128e-6, 5.2e-9))
    burst = Counter(cluster.place(prompt_of(1000, s), finish=False).prefill for s in range(45))
    assert burst == {"p0": 5, "p1": 20, "p2": 20}


@pytest.mark.parametrize(
    ("samples", "line"),
    [(3, (1.0, 0, 0)), (100, (0.001, 0, 80e-9))],
    ids=["a few slow steps", "alike on the usual work, and not far from it"],
)
def test_weak_evidence_does_not_starve_a_worker(samples, line):
    cluster = split_cluster(prefill=2)
    cluster.measure()
    cluster.measure("p0", samples=samples, prefill=line)
    places = Counter(cluster.place(prompt_of(8000, seed)).prefill for seed in range(10))
    assert places == {"p0": 5, "p1": 5}


def test_a_decode_worker_with_slow_steps_or_no_free_blocks_is_passed_over():
    cluster = split_cluster(decode=3)
    cluster.measure()
    cluster.measure("d0", decode=(0.05, 2e-4))
    cluster.report("d1", load=WorkerLoad(sequences=2, used_blocks=4090))
    cluster.report("d2", load=WorkerLoad(sequences=20, used_blocks=100))
    places = {cluster.place(prompt_of(1000, seed), max_tokens=200).decode for seed in range(5)}
    assert places == {"d2"}


@pytest.mark.parametrize(
    ("case", "tokens", "streams", "queued_on_p", "link", "splits"),
    [
        ("a short prompt on an idle worker", 100, 0, 0, {}, False),
        ("the same would stall many streams", 100, 50, 0, {}, True),
        ("a long prompt, where it is a near tie", 16_000, 0, 0, {}, True),
        ("the prefill worker is far behind", 2000, 5, 200_000, {}, False),
        ("and yet the stall would cost more", 2000, 200, 200_000, {}, True),
        ("a slow link", 2000, 5, 0, {"link": SLOW_LINK}, False),
    ],
)
def test_auto_weighs_the_stall_against_the_wait(case, tokens, streams, queued_on_p, link, splits):
    for mode, expected in {"auto": splits, "always": True, "never": False}.items():
        cluster = split_cluster(1, 1, mode)
        cluster.measure(**link)
        cluster.report("d0", load=WorkerLoad(sequences=streams))
        cluster.report("p0", load=WorkerLoad(queued_tokens=queued_on_p))
        assert bool(cluster.place(prompt_of(tokens)).prefill) == expected


def test_requests_that_wait_for_the_prefill_worker_are_not_streams_to_stall():
    cluster = split_cluster(1, 1, "auto")
    cluster.measure()
    cluster.report("d0", load=WorkerLoad(sequences=2))
    places = [cluster.place(prompt_of(8000, seed), finish=False).prefill for seed in range(5)]
    assert places[:2] == ["p0", "p0"] and None in places


def test_auto_tries_a_link_that_has_not_been_measured():
    cluster = split_cluster(1, 1, "auto")
    assert [cluster.place(prompt_of(n)).prefill for n in (17, 18)] == [None, "p0"]
    cluster.measure()
    assert cluster.place(prompt_of(18)).prefill is None


def test_no_link_is_tried_at_the_cost_of_computing_more():
    cluster, prompt = split_cluster(1, 1, "auto"), prompt_of(32_040)
    cluster.store("d0", prompt[:32_000])
    assert cluster.place(prompt).prefill is None


def test_a_prefill_worker_that_is_full_of_earlier_streams_is_passed_over():
    cluster = split_cluster(prefill=2)
    cluster.report("p0", load=WorkerLoad(sequences=3, used_blocks=4090))
    assert {cluster.place(prompt_of(1000, seed)).prefill for seed in range(4)} == {"p1"}


@pytest.mark.parametrize(("states", "chosen"), [(1000, "d0"), (24, "d1")])
def test_a_hit_does_not_draw_a_request_to_a_worker_whose_states_have_run_out(states, chosen):
    capacity = Capacity(16, {FULL: 4096, STATES: states}, {"target": 4096}, 256)
    cluster, prompt = Cluster(0, 2, "never", capacity), prompt_of(1000)
    cluster.measure(link=SLOW_LINK)
    cluster.store("d0", prompt, pools=[FULL, STATES])
    for name, sequences in ("d0", 10), ("d1", 5):
        used_blocks = 4096 * 2 * sequences // states
        cluster.report(name, load=WorkerLoad(sequences=sequences, used_blocks=used_blocks))
    assert cluster.place(prompt, max_tokens=200).decode == chosen


def test_a_draining_worker_lends_its_prefixes_until_it_is_retired_and_then_hides_no_holder():
    cluster, prompt = split_cluster(prefill=2), prompt_of(8001)
    cluster.store("d1", prompt)
    cluster.store("p0", prompt[:7900])
    cluster.report("d1", load=WorkerLoad(draining=True))
    cluster.report("p0", load=WorkerLoad(queued_tokens=50_000))
    assert cluster.place(prompt) == ("p1", "d0", "d1")
    cluster.dispatcher.router.retire(cluster.dispatcher.router.workers[cluster.infos["d1"].address])
    assert cluster.place(prompt) == ("p1", "d0", "p0")


def test_a_resumed_stream_goes_where_its_output_is_cached():
    cluster, prompt, output = split_cluster(0, 2), prompt_of(10), prompt_of(8000)
    cluster.dispatcher.submit(Request("slow", Prompt(prompt), 9000), cluster.events.append)
    ((name, message),) = cluster.sent()
    cluster.report(name, [Output(message.request.id, 0, list(map(Sample, output)), None, 0)])
    cluster.store(name, prompt + output)
    cluster.dispatcher.pause("slow")
    cluster.dispatcher.resume("slow")
    assert [to for to, _ in cluster.sent()] == [name, name]


def test_auto_does_not_split_what_the_decode_worker_has_cached():
    cluster, prompt = split_cluster(1, 1, "auto"), prompt_of(3000)
    cluster.store("d0", prompt)
    cluster.report("d0", load=WorkerLoad(sequences=20))
    assert cluster.place(prompt) == (None, "d0", None)


def test_a_stale_index_is_mended_by_a_snapshot():
    cluster, stale, fresh = split_cluster(), prompt_of(2000), prompt_of(2000, seed=1)
    cluster.store("p2", stale)
    cluster.dispatcher.on_message(cluster.infos["p2"].address, Disconnected())
    assert cluster.sent() == [("p2", Subscribe())]
    assert cluster.place(stale)[::2] == ("p0", None)
    cluster.store("p2", fresh, is_snapshot=True)
    assert [cluster.place(p)[::2] for p in (fresh, stale)] == [("p2", None), ("p1", None)]


def test_workers_of_different_block_sizes_fetch_no_prefix_from_each_other():
    cluster, prompt = split_cluster(prefill=1), prompt_of(2000)
    cluster.add("p1", Capacity(32, LARGE.blocks, LARGE.batch_tokens, 256))
    cluster.store("p0", prompt)
    cluster.report("p0", load=WorkerLoad(queued_tokens=50_000))
    assert cluster.place(prompt)[::2] == ("p1", None)


@pytest.mark.parametrize("seed", range(5))
def test_the_index_holds_exactly_what_the_workers_do(seed):
    rng, index, tiers = random.Random(seed), CacheIndex(), {}
    for _ in range(300):
        if rng.random() < 0.1 or not tiers:
            tiers[index.add(LARGE)] = set(), set()
        index_id = rng.choice(list(tiers))
        changes = [{bytes([rng.randrange(12)]): rng.random() < 0.6} for _ in range(2)]
        is_snapshot = rng.random() < 0.05
        index.apply(index_id, CacheEvents(*({FULL: change} for change in changes), is_snapshot))
        tiers[index_id] = tuple(
            {h for h, present in (dict.fromkeys(held, not is_snapshot) | change).items() if present}
            for held, change in zip(tiers[index_id], changes, strict=True)
        )
        if rng.random() < 0.08:
            index.remove(index_id)
            del tiers[index_id]
        expected = Counter()
        for index_id, (device, host) in tiers.items():
            expected.update({h: (3 if h in device else 2) << 2 * index_id for h in device | host})
        assert dict(index.holders[FULL]) == dict(expected)
