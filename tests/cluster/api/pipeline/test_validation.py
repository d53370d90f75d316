"""The limits that a worker's KV cache puts on a request."""

import pytest

from cluster.api.pipeline.served_model import GenerationDefaults
from cluster.api.pipeline.validation import worker_request
from cluster.api.protocol.errors import ApiError
from cluster.api.protocol.requests import GenerationRequest
from kvtransfer.cache_specs import attention_spec
from kvtransfer.layout import PoolId
from tests.support.views import worker_info
from workers.protocol.capacity import TARGET, Capacity


@pytest.mark.parametrize(("prompt_tokens", "max_tokens"), [(70, 1), (60, 10)])
def test_past_the_kv_cache_the_limit_that_is_named_fits(prompt_tokens, max_tokens):
    capacity = Capacity(16, {PoolId(TARGET, attention_spec(None)): 4}, {TARGET: 32}, 8)
    workers = [worker_info("decode", "decode", capacity)]

    def build(prompt_tokens, max_tokens):
        request = GenerationRequest(prompts=[[0]], max_tokens=max_tokens)
        return worker_request([0] * prompt_tokens, request, workers, GenerationDefaults())

    with pytest.raises(ApiError, match="KV cache") as caught:
        build(prompt_tokens, max_tokens)
    asked = prompt_tokens + max_tokens
    words = f"This model's maximum context length is 65 tokens. However, you requested {asked} "
    assert words in str(caught.value)
    build(65 - max_tokens, max_tokens)
