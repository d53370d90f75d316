"""Errors in OpenAI's format."""

import json

from pydantic import BaseModel


class ErrorDetails(BaseModel):
    message: str
    type: str
    param: str | None
    code: int


class ErrorBody(BaseModel):
    error: ErrorDetails


class ApiError(Exception):
    def __init__(self, param: str | None, message: str, status: int = 400) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.param = param
        self.status = status

    def to_json(self) -> bytes:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        details = ErrorDetails(message=str(self), type=kind, param=self.param, code=self.status)
        # Pydantic's own encoder refuses a lone surrogate, which a message may quote.
        return json.dumps(ErrorBody(error=details).model_dump()).encode()


def context_exceeded(
    field: str,
    context_tokens: int,
    prompt_tokens: int,
    output_tokens: int = 0,
    at_least: bool = False,
    cause: str = "",
) -> ApiError:
    """The error for a request past the context. `at_least` if the prompt was not counted in full.

    `cause` is a sentence that says why the limit is below the model's own.

    Agents compact their history when they see OpenAI's words for it. LangChain looks for OpenAI's
    error code anywhere in the body, so the message ends with that.
    """
    bound = "at least " if at_least else ""
    source = "messages" if field == "messages" else "prompt"
    return ApiError(
        field,
        f"This model's maximum context length is {context_tokens} tokens."
        f" However, you requested {bound}{prompt_tokens + output_tokens} tokens"
        f" ({bound}{prompt_tokens} in the {source}, {output_tokens} in the completion)."
        f"{cause and ' '}{cause}"
        f" Please reduce the length of the {source} or completion. (context_length_exceeded)",
    )
