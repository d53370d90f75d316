"""Cache, scheduler and runner together, against `transformers`."""

import msgspec
import pytest

from tests.support.models import prompt_of

SEEDED = {"temperature": 0.9, "top_p": 0.95, "seed": 7, "frequency_penalty": 0.5}


@pytest.fixture(params=[1, 2], ids=["one step in flight", "two steps in flight"])
def depth(request):
    return request.param


@pytest.fixture(params=[True, False], ids=["split", "local"])
def split(request):
    return request.param


def test_a_prefill_cancelled_after_one_chunk_caches_only_that_chunk(make_rig, split):
    rig, prompt = make_rig(), prompt_of(400)
    worker = rig.p if split else rig.d
    cancelled = rig.submit(prompt, split=split)
    rig.until(lambda: worker.status.prefilled_tokens)
    rig.dispatcher.abort(cancelled.request.id)
    rig.paused, queued = {worker}, len(worker._inbox)
    rig.until(lambda: len(worker._inbox) > queued and (not split or not rig.d.core._groups))
    rig.paused = set()
    rig.until(lambda: not rig.blocks_in_use())
    computed = worker.status.prefilled_tokens
    assert rig.same(prompt, split=split).cached_tokens == computed < 399
    rig.assert_clean()


def test_two_copies_at_once_prefill_once(make_rig, depth, split):
    rig = make_rig(depth=depth)
    rig.assert_same(*(rig.submit(prompt_of(400), split=split) for _ in range(2)))
    assert sum(engine.status.prefilled_tokens for engine in rig.engines) == 400 + 16
    rig.assert_clean()


def test_the_last_sampled_token_has_no_kv_to_reuse(make_rig, depth, split):
    rig, prompt = make_rig(depth=depth), prompt_of(20)
    first = rig.same(prompt, 12, split=split)
    assert rig.same(prompt + first.tokens() + prompt_of(5), split=False).cached_tokens == 16


def test_generated_tokens_are_reused_by_the_next_turn(make_rig, depth):
    rig, prompt = make_rig(depth=depth), prompt_of(20)
    first = rig.same(prompt, 13)
    assert rig.same(prompt + first.tokens() + prompt_of(5), split=False).cached_tokens == 32


def test_another_salt_hits_nothing(make_rig, split):
    rig, prompt = make_rig(), prompt_of(50)
    hits = [rig.same(prompt, split=split, salt=salt).cached_tokens for salt in ["a", "b", "", "a"]]
    assert hits == [0, 0, 0, 48]


@pytest.mark.parametrize("blocks", [{None: 12, 24: 12}, {None: 12}, {24: 6}], ids=str)
def test_a_full_pool_finishes_every_request(make_rig, depth, split, blocks):
    rig = make_rig(depth=depth, decode={"blocks": blocks})
    runs = [rig.submit(prompt_of(80, seed), 64, split=split) for seed in range(8)]
    rig.assert_same(*runs)
    assert rig.d.status.preemptions <= 2 * len(runs)
    assert [run.cached_tokens for run in runs] == [0] * 8
    rig.assert_clean()


def test_a_worker_refuses_what_can_never_fit(make_rig):
    rig = make_rig(decode={"kv_cache_tokens": 12 * 16})
    view = rig.dispatcher.router.workers[rig.d.info.address]
    view.info = msgspec.structs.replace(view.info, capacity=rig.p.info.capacity)
    impossible, fine = rig.submit(prompt_of(150), 64), rig.submit(prompt_of(80), 64)
    rig.assert_same(fine)
    assert impossible.failure == "it does not fit the KV cache"


@pytest.mark.parametrize("length", [1, 15, 16, 17, 50])
def test_choices_fork_from_one_prefill(make_rig, depth, split, length):
    rig = make_rig(depth=depth)
    run = rig.same(prompt_of(length), 30, split=split, n=3, sampling=SEEDED)
    assert len({tuple(run.tokens(choice)) for choice in range(3)}) == 3
    assert sum(engine.status.prefilled_tokens for engine in rig.engines) == length - 1 + 3
    rig.assert_clean()


def test_a_seeded_stream_is_the_same_alone_batched_split_and_preempted(make_rig, depth):
    prompt = prompt_of(40)
    alone = make_rig(prefill=None).same(prompt, 50, n=2, sampling=SEEDED)
    rig = make_rig(depth=depth, decode={"kv_cache_tokens": 16 * 16})
    neighbours = [rig.submit(prompt_of(30, seed), 70) for seed in range(2)]
    crowded = rig.submit(prompt, 50, n=2, sampling=SEEDED)
    rig.assert_same(*neighbours, crowded)
    assert rig.d.status.preemptions > 0
    assert crowded.cached_tokens == 0
    assert [crowded.tokens(i) for i in range(2)] == [alone.tokens(i) for i in range(2)]
    rig.assert_clean()


def test_a_stop_token_ends_the_choice_while_the_next_step_is_in_flight(make_rig):
    rig, prompt = make_rig(depth=2), prompt_of(20)
    tokens = rig.same(prompt, 20, sampling=SEEDED).tokens()
    stopped = rig.same(prompt, 20, sampling=SEEDED, stop_tokens=frozenset([tokens[5]]))
    assert stopped.tokens() == tokens[: tokens.index(tokens[5]) + 1]
    assert stopped.finishes == ["stop"]
    rig.assert_clean()


def test_a_stream_keeps_stepping_beside_a_long_prefill(make_rig):
    rig = make_rig(prefill=None)
    stream = rig.submit(prompt_of(10), 100)
    rig.until(lambda: stream.samples)
    long = rig.submit(prompt_of(400), 1)
    rig.until(lambda: rig.d.status.prefilled_tokens > 10)
    before = rig.d.status.generated_tokens
    rig.until(lambda: rig.d.status.prefilled_tokens == 410)
    assert rig.d.status.generated_tokens - before >= 400 // 32
    rig.assert_same(stream, long)


def test_max_num_seqs_bounds_a_step_and_a_cpu_ignores_the_gpus_utilization(make_rig, caplog):
    with caplog.at_level("INFO"):
        rig = make_rig(prefill=None, max_num_seqs=3, gpu_memory_utilization=0.01)
    assert "gpu_memory_utilization is ignored" in caplog.text
    sizes, launch = [], rig.d._runner.launch
    rig.d._runner.launch = lambda step: sizes.append(len(step.batch)) or launch(step)
    penalised = {"presence_penalty": 0.5}
    rig.assert_same(*(rig.submit(prompt_of(5, s), 8, sampling=penalised, n=2) for s in range(4)))
    assert max(sizes) == 3
