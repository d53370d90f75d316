"""A prompt's logprobs, against those of `transformers`."""

import torch

from tests.support.reference import TOLERANCE, reference_logprobs
from workers.protocol.requests import EchoRequest


def echo(rig, prompt, alternatives=3):
    return rig.submit(prompt, 1, kind=EchoRequest, sampling={"logprobs": alternatives})


def check_echoes(rig, *runs):
    rig.finish(*runs)
    for run in runs:
        (first, *rest), samples = run.request.prompt.tokens, run.samples[0]
        expected = reference_logprobs(rig.model, [first], rest)
        own = expected[range(len(rest)), rest]
        best = expected.topk(run.request.sampling.logprobs).values
        assert run.tokens() == rest
        ours = torch.tensor([[s.logprob, *(p for _, p in s.alternatives)] for s in samples])
        torch.testing.assert_close(ours, torch.cat([own[:, None], best], 1), atol=TOLERANCE, rtol=0)
        least, most = ((expected > own[:, None] + d).sum(1) + 1 for d in (TOLERANCE, -TOLERANCE))
        ranks = torch.tensor([sample.rank for sample in samples])
        assert ((least <= ranks) & (ranks <= most)).all()
