"""The limit on an answer that is not streamed, which the ingress holds until its last token."""

from msgspec.structs import replace

from cluster.api.openai.bodies import GenerationBody
from cluster.api.protocol.errors import ApiError
from workers.protocol.requests import Request

MAX_ENTRIES = 1 << 21  # tokens, and alternatives to them


def within_answer_limit(requests: list[Request], body: GenerationBody) -> list[Request]:
    """A default `max_tokens` is lowered to fit. Text alone takes too little to need a limit."""
    if body.stream or not body.lists_tokens:
        return requests
    most = MAX_ENTRIES // (len(requests) * body.n * (1 + (body.alternatives or 0)))
    field, asked = body.token_limit
    if (needed := asked or body.min_tokens) > most:
        raise ApiError(
            field if asked else "min_tokens",
            f"an answer that is not streamed may list {MAX_ENTRIES} tokens and alternatives in all,"
            f" which is {most} tokens for each choice here, not {needed}; ask for fewer, or stream",
        )
    return [replace(request, max_tokens=min(request.max_tokens, most)) for request in requests]
