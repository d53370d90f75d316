"""`transformers`, run alone, as the judge of every result."""

from functools import cache

import torch
from transformers import AutoConfig, AutoModelForCausalLM

TOLERANCE = 1e-3


@cache
def reference_model(model, dtype=torch.float32):
    is_capped = getattr(AutoConfig.from_pretrained(model), "attn_logit_softcapping", None)
    attention = "eager" if is_capped else None  # SDPA has no cap
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=dtype, attn_implementation=attention)
    return loaded.eval()


@torch.inference_mode()
def reference_logprobs(model, prompt, tokens, dtype=torch.float32):
    """One row for each of `tokens`, given the prompt and the tokens before it."""
    inputs = torch.tensor([prompt + tokens[:-1]])
    logits = reference_model(model, dtype)(inputs, logits_to_keep=len(tokens)).logits[0]
    return logits.float().log_softmax(-1)


def reference_scores(model, query, items, labels):
    """The labels' logprobs after the query and each item, one at a time."""
    return torch.cat([reference_logprobs(model, query + item, [0])[:, labels] for item in items])


def assert_same(model, prompt, tokens, logprobs, greedy=True):
    """Logprobs too, since a corrupt cache often picks the same token."""
    expected = reference_logprobs(model, prompt, tokens)
    chosen = expected[range(len(tokens)), tokens]
    torch.testing.assert_close(torch.tensor(logprobs), chosen, atol=TOLERANCE, rtol=0)
    if greedy:
        torch.testing.assert_close(chosen, expected.amax(-1), atol=TOLERANCE, rtol=0)


def assert_as_accurate_as_transformers(model, runs, dtype):
    """In 16 bits, the error against float32 may be twice that of `transformers`."""
    ours, theirs = [], []
    for prompt, samples in runs:
        tokens = [sample.token for sample in samples]
        ids, logprobs = torch.tensor([sample.alternatives for sample in samples]).unbind(-1)
        exact = reference_logprobs(model, prompt, tokens).gather(1, ids.long())
        ours.append(logprobs - exact)
        theirs.append(
            reference_logprobs(model, prompt, tokens, dtype).gather(1, ids.long()) - exact
        )
    assert torch.cat(ours).abs().mean() <= 2 * torch.cat(theirs).abs().mean()
