"""Each of CUDA's rules that the emulator keeps, broken in the smallest way."""

import contextlib

import pytest
import torch

from tests.emulated_gpu.card import Violation, card
from tests.emulated_gpu.checks import no_violations
from tests.emulated_gpu.memory import CONTEXT_BYTES
from tests.gpu.waits import no_waits


@contextlib.contextmanager
def violation(words):
    with pytest.raises(Violation, match=f"{words}.* at {__file__}:"):
        yield
    card.violations.clear()


def on_device(*values):
    return torch.tensor(values, device="cuda")


def captured(work, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        result = work()
    return graph, result


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x + torch.arange(3),
        lambda x: torch.cat([x, torch.arange(3)]),
        lambda x: torch.arange(3)[x],
        lambda x: torch.arange(3).add_(x),
        lambda x: torch.tensor(1).add_(x[0]),
        lambda x: x.index_select(0, torch.tensor(1)),
        lambda x: torch.randn(3, device="cuda", generator=torch.Generator()),
    ],
)
def test_host_and_device_do_not_mix(work):
    with violation("mixes host and device"):
        work(on_device(0, 1, 2))


def test_a_host_scalar_is_passed_by_value():
    scalar = torch.tensor(2)
    product = on_device(1, 2) * scalar
    scalar.zero_()
    assert product.tolist() == [2, 4]


@pytest.mark.parametrize("is_inference", [False, True])
@pytest.mark.parametrize(
    "work",
    [
        lambda x: x[0].item(),
        lambda x: bool(x[0]),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: f"{x}",
        lambda x: x.masked_fill(x > 0, x[0]),
        lambda x: x.nonzero(),
        lambda x: x.unique(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x[torch.arange(2)],
        lambda x: x.index_put_((x,), torch.tensor(1)),
        lambda x: x.repeat_interleave(x),
        lambda x: torch.equal(x, x),
        lambda x: torch.tensor([1], device="cuda"),
        lambda x: torch.arange(3).to("cuda"),
        lambda x: torch.zeros(1 << 20).to("cuda", non_blocking=True),
        lambda x: torch.arange(3).copy_(x, non_blocking=True),
    ],
)
def test_a_sync_is_seen_in_debug_mode_and_in_a_capture(work, is_inference):
    with torch.inference_mode(is_inference):
        x = on_device(0, 1, 2)
        with violation("a hidden sync"), no_waits():
            work(x)
        with violation("while a graph is captured"):
            captured(lambda: work(x))


def test_nothing_runs_until_the_host_waits_and_then_only_up_to_its_event():
    x, first, second = on_device(1), torch.cuda.Event(), torch.cuda.Event()
    for event in first, second:
        x.add_(1)
        event.record()
    assert x.backing.item() == 1 and not first.query()
    first.synchronize()
    assert x.backing.item() == 2 and first.query() and not second.query()


@pytest.mark.parametrize(("waits", "expected"), [(False, [1]), (True, [2])])
def test_another_stream_sees_a_result_only_if_it_waits(waits, expected):
    x, other = on_device(1).add_(1), torch.cuda.Stream()
    if waits:
        other.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(other):
        assert x.tolist() == expected


@pytest.mark.parametrize("read", [torch.Tensor.tolist, torch.Tensor.numpy, torch.sum])
def test_a_download_is_not_read_before_its_event(read):
    result = on_device(1, 2).to("cpu", non_blocking=True)
    with violation("used before its event"):
        read(result)
    torch.cuda.synchronize()
    assert result.tolist() == [1, 2]


def test_pinned_memory_is_not_rewritten_under_its_copy_and_pageable_memory_may_be():
    pageable, pinned = torch.ones(2), torch.ones(2).pin_memory()
    staged = pageable.to("cuda", non_blocking=True)
    pageable.zero_()
    assert staged.tolist() == [1, 1]
    pinned.to("cuda", non_blocking=True)
    pinned.numpy()[0] = 0
    with violation("pinned memory is rewritten"):
        torch.cuda.synchronize()


def test_a_capture_runs_nothing_and_freezes_scalars():
    x, step = on_device(1), 2
    graph, _ = captured(lambda: x.add_(step))
    assert x.tolist() == [1]
    step = 100
    graph.replay()
    assert x.tolist() == [3]


def test_a_graph_keeps_no_tensor_alive():
    inputs = [on_device(1)]
    graph, _ = captured(lambda: inputs[0] + 1)
    inputs[0] = on_device(2)
    with violation("a graph reads freed memory"):
        graph.replay()


def test_a_replay_spoils_the_results_of_the_graphs_that_share_its_pool():
    x, pool = on_device(1.0), torch.cuda.graph_pool_handle()
    (first, spoilt), (second, kept) = captured(lambda: x + 1, pool), captured(lambda: x + 2, pool)
    first.replay()
    second.replay()
    assert spoilt.isnan().item() and kept.item() == 3


def test_an_index_out_of_range_shows_at_the_next_sync_with_its_own_line():
    x = on_device(0, 5)
    x[x]
    with violation("index failed on the device"):
        torch.cuda.synchronize()


def test_new_memory_holds_nothing_usable():
    assert torch.empty(3, device="cuda").isnan().all()


def test_memory_is_reserved_until_the_cache_is_emptied_and_can_run_out(monkeypatch):
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    monkeypatch.setattr(card, "total_bytes", CONTEXT_BYTES + before + (3 << 30))
    view = torch.empty(2 << 30, dtype=torch.uint8, device="cuda")[:1]
    with pytest.raises(torch.OutOfMemoryError):
        view.new_empty(2 << 30)
    del view
    assert torch.cuda.mem_get_info()[0] == 1 << 30
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info()[0] >= 3 << 30


def test_a_violation_that_is_caught_still_fails_the_test():
    with (
        pytest.raises(AssertionError, match="mixes host and device"),
        no_violations(),
        contextlib.suppress(RuntimeError),
    ):
        on_device(1) + torch.ones(1)
    card.violations.clear()
