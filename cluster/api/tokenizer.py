"""Text to tokens and back, by the model's own tokenizer and chat template."""

import inspect
from functools import cache
from pathlib import Path

from cluster.api.errors import ApiError
from cluster.api.schemas import ChatBody
from workers.errors import StartupError

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class Tokenizer:
    """Without tokenizer files it refuses text and gives none, and the model serves token ids."""

    def __init__(self, folder: Path) -> None:
        self.present = any((folder / name).is_file() for name in TOKENIZER_FILES)
        self.has_chat_template = False
        self.token_text = cache(self._token_text)
        if not self.present:
            return
        from transformers import AutoTokenizer  # slow, and worker replicas import this module too

        try:
            self._wrapper = AutoTokenizer.from_pretrained(folder)
            self._backend = self._wrapper.backend_tokenizer
        except Exception as error:  # the Rust library raises a bare Exception
            raise StartupError(f"cannot load the tokenizer in {folder}: {error}") from error
        self._backend.no_truncation()
        self._backend.no_padding()
        self._anchor = self.encode("a", False, "prompt")
        self.has_chat_template = bool(self._wrapper.chat_template)
        # These steer `transformers` itself, and one would let a client run its own template.
        self._reserved_names = set(inspect.signature(self._wrapper.apply_chat_template).parameters)

    def encode(self, text: str, add_special_tokens: bool, field: str) -> list[int]:
        if not self.present:
            raise ApiError(field, "this model has no tokenizer; send token ids")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ApiError(field, f"character {error.start} is a lone surrogate") from error
        # Only the batch form lets go of the GIL, which the open streams need meanwhile.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def encode_chat(self, body: ChatBody) -> list[int]:
        if not self.has_chat_template:
            raise ApiError("messages", "this model has no chat template; use /v1/completions")
        if reserved := body.chat_template_kwargs.keys() & self._reserved_names:
            raise ApiError("chat_template_kwargs", f"{min(reserved)} is not a template variable")
        try:
            text = self._wrapper.apply_chat_template(
                [message.for_template() for message in body.messages],
                tokenize=False,
                add_generation_prompt=body.add_generation_prompt
                and not body.continue_final_message,
                continue_final_message=body.continue_final_message,
                **body.chat_template_kwargs,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ApiError("messages", f"the chat template refused them: {error}") from error
        return self.encode(str(text), body.add_special_tokens, "messages")

    def decode(self, tokens: list[int], skip_special_tokens: bool) -> str:
        return self._backend.decode(tokens, skip_special_tokens) if self.present else ""

    def _token_text(self, token: int) -> str:
        if not self.present:
            return f"token_id:{token}"
        # Some tokenizers drop the space that starts a text, so something must come before.
        anchor = self.decode(self._anchor, False)
        return self.decode([*self._anchor, token], False).removeprefix(anchor)
