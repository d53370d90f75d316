"""No field of vLLM's that changes an answer is ignored, and loose values are taken as meant."""

import pytest

from cluster.api.openai.chat import ChatBody
from cluster.api.openai.completions import CompletionBody
from cluster.api.protocol.errors import ApiError

MESSAGES = [{"role": "user", "content": "Hello"}]
BODIES = {CompletionBody: {"prompt": "Hello"}, ChatBody: {"messages": MESSAGES}}

# The fields of `CompletionRequest` and `ChatCompletionRequest` in vLLM 0.36, and a few older ones.
# Each has a value that asks for something, and a refused one also has a value that does not.
HONOURED = {
    "allowed_token_ids": [5],
    "bad_words": ["a"],
    "cache_salt": "salt",
    "frequency_penalty": 1,
    "ignore_eos": True,
    "include_stop_str_in_output": True,
    "length_penalty": 2,
    "logit_bias": {"5": 1},
    "logprobs": True,
    "max_tokens": 5,
    "min_p": 0.5,
    "min_tokens": 1,
    "model": "tiny",
    "n": 2,
    "presence_penalty": 1,
    "priority": 1,
    "prompt_logprobs": 1,
    "repetition_penalty": 2,
    "response_format": {"type": "json_object"},
    "return_token_ids": True,
    "return_tokens_as_token_ids": True,
    "seed": 1,
    "skip_special_tokens": False,
    "stop": ["a"],
    "stop_token_ids": [5],
    "stream": True,
    "stream_options": {"include_usage": True},
    "structured_outputs": {"regex": "a"},
    "temperature": 0.5,
    "top_k": 5,
    "top_p": 0.5,
    "truncate_prompt_tokens": 5,
    "use_beam_search": True,
}
HONOURED_IN = {
    CompletionBody: {"add_special_tokens": False, "echo": True},
    ChatBody: {
        "add_generation_prompt": False,
        "add_special_tokens": True,
        "chat_template_kwargs": {"a": 1},
        "continue_final_message": True,
        "include_reasoning": False,
        "max_completion_tokens": 5,
        "parallel_tool_calls": False,
        "reasoning_effort": "low",
        "tool_choice": "none",
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "top_logprobs": 1,
    },
}
REFUSED = {
    "best_of": (2, 1),
    "ec_transfer_params": ({"a": 1}, {}),
    "guided_whitespace_pattern": ("", None),
    "kv_transfer_params": ({"do_remote_decode": True}, {}),
    "logits_processors": (["a.b"], []),
    "logprob_token_ids": ([5], []),
    "prompt_embeds": ("AAAA", None),
    "repetition_detection": ({"max_pattern_size": 3, "min_count": 2}, {"max_pattern_size": 0}),
    "return_prompt_text": (True, False),
    "return_weight_versions": (True, False),
    "structural_tag": ("{}", ""),
    "suffix": ("a", ""),
    "thinking_token_budget": (0, -1),
    "truncation_side": ("right", "left"),
    "vllm_xargs": ({"a": 1}, {}),
    "watermarking": (True, False),
}
REFUSED_IN_CHAT = {
    "chat_template": ("{{ 1 }}", ""),
    "documents": ([{"text": "a"}], []),
    "echo": (True, False),
}
WITHOUT_EFFECT = {
    # Labels, and the size of a stream's chunks.
    "request_id": "a",
    "session_id": "a",
    "stream_interval": 5,
    "user": "a",
    # For media, which is refused, and for routes and outputs that only vLLM has.
    "media_io_kwargs": {"image": {}},
    "mm_payload": "none",
    "mm_processor_kwargs": {"a": 1},
    "return_mm_kwargs": False,
    "return_token_offsets": True,
    "routed_experts_prompt_start": 1,
    # No space is ever added.
    "spaces_between_special_tokens": False,
}


@pytest.mark.parametrize("schema", BODIES)
def test_each_of_vllms_fields_is_read_or_refused_or_changes_nothing(schema):
    def parse(**fields):
        return schema.parse(BODIES[schema] | fields)

    for name, value in (HONOURED | HONOURED_IN[schema]).items():
        assert getattr(parse(**{name: value}), name) != getattr(parse(), name), name
    for name, (asking, idle) in (REFUSED | (REFUSED_IN_CHAT if schema is ChatBody else {})).items():
        parse(truncate_prompt_tokens=5, **{name: idle})
        with pytest.raises(ApiError, match=f"^{name}: .*not supported"):
            parse(truncate_prompt_tokens=5, **{name: asking})
    assert parse(**WITHOUT_EFFECT) == parse()


@pytest.mark.parametrize(
    ("schema", "loose", "meant"),
    [
        (CompletionBody, {"seed": -1}, {}),
        (ChatBody, {"seed": -1.0}, {}),
        (CompletionBody, {"stop": ""}, {}),
        (ChatBody, {"stop": [""], "bad_words": [""]}, {}),
        (ChatBody, {"stop": ["", "a", None], "bad_words": "b"}, {"stop": "a", "bad_words": ["b"]}),
        (CompletionBody, {"logprobs": False}, {}),
        (CompletionBody, {"logprobs": True}, {"logprobs": 1}),
        (ChatBody, {"logprobs": 1, "top_logprobs": 2.0}, {"logprobs": True, "top_logprobs": 2}),
        (ChatBody, {"max_completion_tokens": 2.0}, {"max_completion_tokens": 2}),
        (CompletionBody, {"max_tokens": 2.0, "n": 2.0, "best_of": 2}, {"max_tokens": 2, "n": 2}),
        (CompletionBody, {"top_k": -1.0, "min_tokens": 1.0}, {"top_k": -1, "min_tokens": 1}),
        (CompletionBody, {"prompt": [[1.0, 2]]}, {"prompt": [1, 2]}),
        (CompletionBody, {"stop_token_ids": [1.0]}, {"stop_token_ids": [1]}),
    ],
)
def test_a_loose_value_is_taken_as_meant(schema, loose, meant):
    ours, expected = (schema.parse(BODIES[schema] | fields) for fields in (loose, meant))
    assert ours.model_dump_json() == expected.model_dump_json()
