"""Seeded streams that are read as they come, so that a test can strike in the middle."""

import json
import time
from itertools import pairwise

import pytest

from tests.support.api import COMPLETIONS
from tests.support.reference import TOLERANCE

SEEDED = {"temperature": 1.0, "seed": 11, "frequency_penalty": 0.3, "repetition_penalty": 1.1}


class Stream:
    def __init__(self, api, prompt, max_tokens, **fields):
        body = {"prompt": prompt, "max_tokens": max_tokens, "stream": True, "logprobs": 0}
        body |= {"ignore_eos": True, "return_token_ids": True} | SEEDED | fields
        self.tokens, self.logprobs, self.times_s, self.text = [], [], [], ""
        self.finish = None
        self._connection = api.open(COMPLETIONS, body)
        self._response = None

    def read(self, count=None):
        """Up to `count` tokens in all, or to the end."""
        if self._response is None:
            self._response = self._connection.getresponse()
            assert self._response.status == 200, self._response.read()
        while len(self.tokens) != count and (line := self._response.readline()):
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                assert "error" not in event and not self.finish, event
                (choice,) = event["choices"]
                self.tokens += choice["token_ids"]
                self.logprobs += choice["logprobs"]["token_logprobs"]
                self.text += choice["text"]
                self.finish = choice["finish_reason"]
                self.times_s.append(time.monotonic())
        if count is None:
            self.close()
        return self

    def close(self):
        self._connection.close()

    @property
    def longest_pause(self):
        """How long it was, and when it ended."""
        return max(((b - a, b) for a, b in pairwise(self.times_s)), default=(0, 0))

    def assert_identical(self, calm):
        assert (self.tokens, self.text, self.finish) == (calm.tokens, calm.text, calm.finish)
        assert self.logprobs == pytest.approx(calm.logprobs, abs=TOLERANCE)
