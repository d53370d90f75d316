"""A prompt's logprobs are complete and those of `transformers`, whatever the cache holds."""

import pytest
import torch

from tests.support.models import prompt_of
from tests.support.reference import TOLERANCE, reference_logprobs
from workers.request import EchoRequest


def echo(rig, prompt, alternatives=3):
    return rig.submit(prompt, 1, kind=EchoRequest, sampling={"logprobs": alternatives})


def check(rig, *runs):
    rig.finish(*runs)
    for run in runs:
        (first, *rest), samples = run.request.prompt, run.samples[0]
        expected = reference_logprobs(rig.model, [first], rest)
        own = expected[range(len(rest)), rest]
        best = expected.topk(run.request.sampling.logprobs).values
        assert run.tokens() == rest
        ours = torch.tensor([[s.logprob, *(p for _, p in s.alternatives)] for s in samples])
        torch.testing.assert_close(ours, torch.cat([own[:, None], best], 1), atol=TOLERANCE, rtol=0)
        least, most = ((expected > own[:, None] + d).sum(1) + 1 for d in (TOLERANCE, -TOLERANCE))
        ranks = torch.tensor([sample.rank for sample in samples])
        assert ((least <= ranks) & (ranks <= most)).all()


@pytest.mark.parametrize(("model", "depth"), [("neo-24", 1), ("llama3", 2)])
def test_cold_and_cached_and_beside_a_stream(make_rig, monkeypatch, model, depth):
    monkeypatch.setattr("workers.decoding.readout.MAX_LOGITS_AT_ONCE", 2000)
    rig = make_rig(model, depth=depth, prefill=None)
    stream = rig.submit(prompt_of(20), 40)
    for _ in range(2):
        check(rig, *(echo(rig, prompt_of(length), length % 4) for length in (2, 16, 17, 33, 99)))
    rig.assert_same(stream)
    assert rig.same(prompt_of(99), 2).cached_tokens == 96
    rig.assert_clean()


def test_it_goes_on_from_its_next_token_when_its_worker_dies(make_rig):
    rig = make_rig()
    run = echo(rig, prompt_of(400))
    rig.until(lambda: run.samples[0])
    rig.kill(rig.p)
    check(rig, run)
    assert rig.d.status.prefilled_tokens == 399
