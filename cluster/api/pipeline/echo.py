"""What an answer says of its own prompt: `echo` and `prompt_logprobs`.

The logprobs are a request of their own, which runs first and leaves the prompt in a cache. So the
generation after it is an ordinary one, whatever its choices, beams, drafts or route.
"""

from typing import Any, NamedTuple

from msgspec import Raw
from msgspec.structs import replace

from cluster.api.openai.bodies import CompletionBody, GenerationBody
from cluster.api.openai.encoding import encoded
from cluster.api.tokenization.tokenizer import Tokenizer
from workers.protocol.requests import EchoRequest, Request, Sample, SamplingParams

MAX_SKIPPED_BYTES = 16  # of text that the tokenizer has normalised into other bytes


class Echo(NamedTuple):
    text: str = ""
    samples: list[Sample] = []  # for the choice's `logprobs`. The first has none.
    text_offsets: list[int] = []
    prompt_logprobs: list[Raw | None] | None = None


def echo_request(request: Request, body: GenerationBody) -> EchoRequest | None:
    if body.prompt_alternatives is None or len(request.prompt) == 1:
        return None
    sampling = SamplingParams(logprobs=body.prompt_alternatives)
    return EchoRequest(f"{request.id}-echo", request.prompt, 1, sampling, priority=request.priority)


def echo_of(
    number: int,
    prompt: list[int],
    samples: list[Sample],
    body: GenerationBody,
    tokenizer: Tokenizer,
) -> Echo:
    """For the call's prompt of that number. `samples` are of all its tokens but the first."""
    echo = Echo()
    if (count := body.prompt_logprobs) is not None:
        entries = (encoded(_ranked(sample, count, tokenizer)) for sample in samples)
        echo = Echo(prompt_logprobs=[None, *entries])
    if not (isinstance(body, CompletionBody) and body.echo):
        return echo
    text = body.prompt[number]
    if not isinstance(text, str) or body.truncate_prompt_tokens:
        text = tokenizer.decode(prompt, body.skip_special_tokens)
    if body.logprobs is None:
        return echo._replace(text=text)
    shown = (replace(s, alternatives=s.alternatives[: body.logprobs]) for s in samples)
    offsets = _text_offsets(prompt, text, tokenizer)
    return echo._replace(text=text, samples=[Sample(prompt[0]), *shown], text_offsets=offsets)


def _ranked(sample: Sample, count: int, tokenizer: Tokenizer) -> dict[int, Any]:
    others = enumerate(sample.alternatives[:count], start=1)
    entries = [(sample.rank, (sample.token, sample.logprob)), *others]
    return {
        token: {"logprob": logprob, "rank": rank, "decoded_token": tokenizer.token_text(token)}
        for rank, (token, logprob) in entries
    }


def _text_offsets(prompt: list[int], text: str, tokenizer: Tokenizer) -> list[int]:
    """Found in the bytes of the text. A token that is not there, such as an added BOS, has none."""
    data, at, characters, offsets = text.encode(), 0, 0, []
    for token in prompt:
        piece = tokenizer.token_bytes(token)
        if not at and not data.startswith(piece):
            piece = piece.removeprefix(b" ")  # which some tokenizers add at the start
        found = data.find(piece, at, at + len(piece) + MAX_SKIPPED_BYTES)
        start, end = (at, at) if found < 0 else (found, found + len(piece))
        is_inside = start < len(data) and _continues(data[start])
        offsets.append(characters + _count(data[at:start]) - is_inside)
        characters, at = characters + _count(data[at:end]), end
    return offsets


def _continues(byte: int) -> bool:
    return byte & 0xC0 == 0x80


def _count(data: bytes) -> int:
    """The characters that begin in it."""
    return len(data) - sum(map(_continues, data))
