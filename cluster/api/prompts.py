"""From a body's prompts or messages to tokens."""

from cluster.api.errors import ApiError
from cluster.api.schemas import ChatBody, CompletionBody
from cluster.api.served_model import ServedModel
from cluster.api.validation import tokens_to_keep

MAX_CHOICES_PER_CALL = 4096


def prompts_of(
    body: CompletionBody | ChatBody, model: ServedModel, context: int
) -> list[list[int]]:
    keep, tokenizer = tokens_to_keep(body, context), model.tokenizer

    def tokens_of(prompt: str | list[int], field: str) -> list[int]:
        if not isinstance(prompt, str):
            return prompt[-keep:] if keep else prompt
        encode = tokenizer.encode_end if keep else tokenizer.encode
        return encode(prompt, body.add_special_tokens, field, keep or context)

    if isinstance(body, ChatBody):
        return [tokens_of(tokenizer.render_chat(body), "messages")]
    if len(body.prompt) * body.n > MAX_CHOICES_PER_CALL:
        raise ApiError("n", f"one call may have {MAX_CHOICES_PER_CALL} choices in all")
    return [tokens_of(prompt, "prompt") for prompt in body.prompt]
