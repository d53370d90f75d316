"""Judging the result of a beam search on a real model."""

import torch

from tests.support.beam_search import search
from tests.support.reference import assert_same, reference_logprobs, reference_model


def transformers_beams(model, prompt, beam_width, max_tokens, stops=(), **options):
    inputs, stops = torch.tensor([prompt]), sorted(stops)
    outputs = reference_model(model).generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        do_sample=False,
        num_beams=beam_width,
        num_return_sequences=beam_width,
        max_new_tokens=max_tokens,
        eos_token_id=stops or None,
        pad_token_id=1,
        **options,
    )
    ends = (
        (tokens, next((i + 1 for i, token in enumerate(tokens) if token in stops), None))
        for tokens in outputs[:, len(prompt) :].tolist()
    )
    return [tokens[:end] for tokens, end in ends]


def assert_best_beams(model, request, choices):
    prompt, params = request.prompt.tokens, request.sampling
    beams = [[sample.token for sample in samples] for samples in choices]
    for tokens, samples in zip(beams, choices, strict=True):
        assert_same(model, prompt, tokens, [sample.logprob for sample in samples], greedy=False)
    options = {
        "min_new_tokens": request.min_tokens,
        "repetition_penalty": params.repetition_penalty,
        "sequence_bias": [[[token], bias] for token, bias in params.logit_bias.items()] or None,
    } | ({"length_penalty": request.length_penalty} if request.n > 1 else {})
    limits = request.n, request.max_tokens, request.stop_tokens
    assert beams == transformers_beams(model, prompt, *limits, **options)
    if not (request.min_tokens or params.has_penalties or params.logit_bias):
        assert beams == search(
            lambda o: reference_logprobs(model, prompt, [*o, 0])[-1].tolist(), request
        )
