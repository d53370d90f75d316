"""From a body and a tokenized prompt to a request that a worker is sure to accept."""

import secrets
from bisect import bisect_left
from collections.abc import Collection

from msgspec.structs import asdict, replace

from cluster.api.openai.bodies import CompletionBody, GenerationBody
from cluster.api.protocol.errors import ApiError, context_exceeded
from kvtransfer.blocks import Footprint
from kvtransfer.prompt import Prompt
from workers.protocol.messages import ModelLimits, WorkerInfo
from workers.protocol.requests import BeamRequest, Request, SamplingParams, generation_footprint

GREEDY_BELOW = 1e-5
DEFAULT_COMPLETION_TOKENS = 16
MAX_ECHOED = 1 << 20
CACHE_IS_SMALLER = "A worker's KV cache has no room for more."
MAX_BEAM_STOPS = 32  # each is one more candidate for every beam in every step


def build_request(
    prompt: list[int],
    body: GenerationBody,
    decoders: list[WorkerInfo],
    default_max_tokens: int | None,
) -> Request:
    limits = decoders[0].limits
    prompt_field = "prompt" if isinstance(body, CompletionBody) else "messages"
    if not prompt:
        raise ApiError(prompt_field, "the prompt is empty")
    max_tokens = _max_tokens(len(prompt), prompt_field, body, decoders)
    if body.token_limit[1] is None and default_max_tokens:
        max_tokens = min(max_tokens, max(default_max_tokens, body.min_tokens))
    if body.min_tokens > max_tokens:
        raise ApiError("min_tokens", f"it is more than the {max_tokens} tokens allowed")
    check_tokens(prompt_field, prompt, limits.vocab_size)
    check_tokens("logit_bias", body.logit_bias, limits.vocab_size)
    check_tokens("stop_token_ids", body.stop_token_ids, limits.vocab_size)
    request = Request(
        id=secrets.token_hex(12),
        prompt=Prompt(prompt, body.cache_salt),
        max_tokens=max_tokens,
        sampling=_sampling(body, limits.vocab_size),
        n=body.n,
        min_tokens=body.min_tokens,
        stop_tokens=frozenset(body.stop_token_ids).union(
            () if body.ignore_eos else limits.eos_tokens
        ),
        priority=body.priority,
    )
    return _as_beam_search(request, body, limits.vocab_size) if body.use_beam_search else request


def _as_beam_search(request: Request, body: GenerationBody, vocab_size: int) -> BeamRequest:
    if body.stop:
        raise ApiError("stop", "a beam search cannot stop at text; use stop_token_ids")
    if len(body.stop_token_ids) > MAX_BEAM_STOPS:
        raise ApiError("stop_token_ids", f"a beam search takes at most {MAX_BEAM_STOPS}")
    if body.n > vocab_size:
        raise ApiError("n", f"a beam search cannot be wider than the {vocab_size} tokens there are")
    return BeamRequest(**asdict(request), length_penalty=body.length_penalty)


def under_grammar(
    request: Request, field: str, grammar: str, limits: ModelLimits, call: str = ""
) -> Request:
    if isinstance(request, BeamRequest):
        raise ApiError(field, "a beam search cannot follow a grammar")
    if request.min_tokens:
        raise ApiError("min_tokens", "a grammar decides when the text may end")
    if not limits.eos_tokens:
        raise ApiError(field, "this needs an end-of-text token, which the model lacks")
    stop_tokens = request.stop_tokens | limits.eos_tokens
    return replace(request, grammar=grammar, call=call, stop_tokens=stop_tokens)


def _sampling(body: GenerationBody, vocab_size: int) -> SamplingParams:
    return SamplingParams(
        temperature=body.temperature if body.temperature >= GREEDY_BELOW else 0.0,
        top_k=body.top_k if 0 < body.top_k < vocab_size else None,
        top_p=body.top_p,
        min_p=body.min_p,
        repetition_penalty=body.repetition_penalty,
        frequency_penalty=body.frequency_penalty,
        presence_penalty=body.presence_penalty,
        logit_bias=body.logit_bias,
        seed=secrets.randbits(63) if body.seed is None else body.seed,
        logprobs=body.alternatives,
    )


def shared_context(workers: list[WorkerInfo]) -> int:
    """The least, since a request may end up on any of them."""
    return min(worker.limits.context_tokens for worker in workers)


def cache_exceeded(
    field: str, workers: list[WorkerInfo], prompt_tokens: int, output_tokens: int
) -> ApiError:
    """For a request that fits the context and no KV cache. An agent must compact that one too."""

    def too_large(tokens: int) -> bool:
        return not any(worker.capacity.fits(Footprint(tokens)) for worker in workers)

    # The last token sampled needs no room.
    most = bisect_left(range(prompt_tokens + output_tokens), True, key=too_large)
    return context_exceeded(field, most, prompt_tokens, output_tokens, cause=CACHE_IS_SMALLER)


def check_tokens(field: str, tokens: Collection[int], vocab_size: int) -> None:
    if tokens and not (min(tokens) >= 0 and max(tokens) < vocab_size):
        raise ApiError(field, f"token ids must be from 0 to {vocab_size - 1}")


def _max_tokens(
    prompt_tokens: int, prompt_field: str, body: GenerationBody, decoders: list[WorkerInfo]
) -> int:
    """What was asked for, or else as many as the context and the KV cache allow."""
    field, asked = body.token_limit
    context, least_output = shared_context(decoders), 1 if asked is None else asked
    if prompt_tokens + (asked != 0) > context:
        raise context_exceeded(prompt_field, context, prompt_tokens, least_output)
    room = context - prompt_tokens
    if asked and asked > room:
        raise context_exceeded(field, context, prompt_tokens, asked)

    def too_large(output_tokens: int, n: int = body.n) -> bool:
        footprint = generation_footprint(prompt_tokens, output_tokens, n)
        return not any(worker.capacity.fits(footprint) for worker in decoders)

    if (asked != 0 or body.prompt_alternatives is not None) and too_large(1, n=1):
        raise cache_exceeded(prompt_field, decoders, prompt_tokens, least_output or 1)
    if asked is not None and not (asked and too_large(asked)):
        return asked
    most = bisect_left(range(1, room + 1), True, key=too_large)
    if most == 0:
        raise ApiError("n", f"{body.n} choices of this prompt do not fit a worker's KV cache")
    if asked is not None:
        if too_large(asked, n=1):
            raise cache_exceeded(field, decoders, prompt_tokens, asked)
        # Not in the words for the context, or an agent would shorten its history in vain.
        raise ApiError(field, f"a worker's KV cache has room for {body.n} choices of {most} tokens")
    return min(most, DEFAULT_COMPLETION_TOKENS) if isinstance(body, CompletionBody) else most


def tokens_to_keep(body: GenerationBody, context: int) -> int | None:
    """Of the end of each prompt. None leaves it whole."""
    if (asked := body.truncate_prompt_tokens) == -1:
        output_tokens = body.token_limit[1]
        return max(1, context - (1 if output_tokens is None else output_tokens))
    if asked and asked > context:
        raise ApiError("truncate_prompt_tokens", f"it is more than the context of {context}")
    return asked


def check_echo(body: GenerationBody, prompts: list[list[int]]) -> None:
    field = "echo" if body.prompt_logprobs is None else "prompt_logprobs"
    if body.stream and body.prompt_logprobs:
        raise ApiError(field, "a stream cannot carry them; use echo with logprobs")
    entries = sum(map(len, prompts)) * body.n * (1 + (body.prompt_alternatives or 0))
    if body.tells_of_prompt and entries > MAX_ECHOED:
        raise ApiError(field, f"one call may repeat {MAX_ECHOED} tokens and alternatives in all")
