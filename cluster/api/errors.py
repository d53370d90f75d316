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
