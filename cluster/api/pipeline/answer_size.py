"""The limits on the parts of an answer that the ingress holds in memory all at once."""

from msgspec.structs import replace

from cluster.api.protocol.errors import ApiError
from cluster.api.protocol.requests import GenerationRequest
from workers.protocol.requests import Request

# Both count tokens, and alternatives to them.
MAX_ENTRIES = 1 << 21
MAX_ECHOED = 1 << 20


def check_echo(request: GenerationRequest, prompts: list[list[int]]) -> None:
    output = request.output
    field = "echo" if output.prompt_logprobs is None else "prompt_logprobs"
    if output.stream and output.prompt_logprobs:
        raise ApiError(field, "a stream cannot carry them; use echo with logprobs")
    entries = sum(map(len, prompts)) * request.n * (1 + (output.prompt_alternatives or 0))
    if output.reports_prompt and entries > MAX_ECHOED:
        raise ApiError(field, f"one call may repeat {MAX_ECHOED} tokens and alternatives in all")


def within_answer_limit(built: list[Request], request: GenerationRequest) -> list[Request]:
    """Lower a default `max_tokens` to fit, and refuse a given one. Text alone needs no limit."""
    output = request.output
    if output.stream or not output.lists_tokens:
        return built
    most = MAX_ENTRIES // (len(built) * request.n * (1 + (output.logprobs or 0)))
    if (needed := request.max_tokens or request.min_tokens) > most:
        raise ApiError(
            request.field_names.max_tokens if request.max_tokens else "min_tokens",
            f"an answer that is not streamed may list {MAX_ENTRIES} tokens and alternatives in all,"
            f" which is {most} tokens for each choice here, not {needed}; ask for fewer, or stream",
        )
    return [replace(one, max_tokens=min(one.max_tokens, most)) for one in built]
