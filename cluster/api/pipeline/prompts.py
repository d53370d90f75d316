"""From a body's prompts or messages to tokens."""

from cluster.api.openai.bodies import ChatBody, CompletionBody
from cluster.api.pipeline.served_model import ServedModel
from cluster.api.pipeline.validation import tokens_to_keep
from cluster.api.protocol.errors import ApiError, context_exceeded
from cluster.api.tokenization.tokenizer import Text, TextTooLong

MAX_CHOICES_PER_CALL = 4096


def prompts_of(
    body: CompletionBody | ChatBody, model: ServedModel, context: int
) -> list[list[int]]:
    keep, tokenizer = tokens_to_keep(body, context), model.tokenizer

    def tokens_of(prompt: Text | list[int], field: str) -> list[int]:
        if isinstance(prompt, list):
            return prompt[-keep:] if keep else prompt
        if keep:
            return tokenizer.encode_end(prompt, body.add_special_tokens, field, keep)
        try:
            return tokenizer.encode(prompt, body.add_special_tokens, field, context)
        except TextTooLong as error:
            asked = body.token_limit[1] or 0
            raise context_exceeded(field, context, error.least_tokens, asked, True) from error

    if isinstance(body, ChatBody):
        return [tokens_of(tokenizer.render_chat(body), "messages")]
    if len(body.prompt) * body.n > MAX_CHOICES_PER_CALL:
        raise ApiError("n", f"one call may have {MAX_CHOICES_PER_CALL} choices in all")
    return [tokens_of(prompt, "prompt") for prompt in body.prompt]
