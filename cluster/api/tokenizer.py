"""Text to tokens and back, by the model's own tokenizer and chat template."""

import contextlib
import inspect
import os
import re
import sys
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from cluster.api.conversation import Conversation
from cluster.api.errors import ApiError
from cluster.api.text import REPLACEMENT, Detokenizer
from workers.errors import StartupError

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
LONG_CHARACTERS_PER_TOKEN = 16
FIRST_PROBE_TOKENS = 1 << 16
CUT_MARGIN_TOKENS = 64  # after a cut in the text, which may change them


class Tokenizer:
    """Without tokenizer files it refuses text and gives none, and the model serves token ids."""

    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        self.present = any((folder / name).is_file() for name in TOKENIZER_FILES)
        self.chat_template = ""
        self.takes_grammars = (folder / "tokenizer.json").is_file()
        self.token_text = cache(self._token_text)
        self._whole_texts: dict[bool, dict[int, str]] = {False: {}, True: {}}
        if not self.present:
            if chat_template:
                raise StartupError("chat_template does nothing for a model with no tokenizer")
            return
        # Slow to import, and the supervisors import this module too.
        from transformers import AutoTokenizer
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        try:
            self._wrapper = AutoTokenizer.from_pretrained(folder)
            self._backend = self._wrapper.backend_tokenizer
        except Exception as error:  # the Rust library raises a bare Exception
            raise StartupError(f"cannot load the tokenizer in {folder}: {error}") from error
        self._backend.no_truncation()
        self._backend.no_padding()
        self._anchor = self._encoding("a", add_special_tokens=False).ids
        self._anchor_length = len(self._backend.decode(self._anchor))
        self._byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
        if chat_template:
            self._use_template(chat_template)
        self.chat_template = str(self._wrapper.chat_template or "")  # it may be several, by name
        # These steer `transformers` itself, and one would let a client run its own template.
        parameters = inspect.signature(self._wrapper.apply_chat_template).parameters
        self._reserved_names = {"messages", *parameters}

    def encode(self, text: str, add_special_tokens: bool, field: str, most: int) -> list[int]:
        """A text of far more than `most` tokens is refused."""
        self._check(text, field)
        # A huge text takes gigabytes to tokenize, and its start is enough to refuse it.
        length = LONG_CHARACTERS_PER_TOKEN * min(most, FIRST_PROBE_TOKENS)
        far_more = most + min(most, FIRST_PROBE_TOKENS)
        while length < len(text):
            if len(self._encoding(text[:length], add_special_tokens)) > far_more:
                raise ApiError(field, f"the text is far longer than the limit of {most} tokens")
            length *= 2
        return list(self._encoding(text, add_special_tokens).ids)

    def encode_end(self, text: str, add_special_tokens: bool, field: str, most: int) -> list[int]:
        """Its last tokens: at most `most`, with any special ones that are added."""
        self._check(text, field)
        length = LONG_CHARACTERS_PER_TOKEN * max(most, CUT_MARGIN_TOKENS)
        while len(encoding := self._encoding(text[-length:], False)) < most + CUT_MARGIN_TOKENS:
            if length >= len(text):
                break
            length *= 2
        added = self._backend.num_special_tokens_to_add(False) if add_special_tokens else 0
        encoding.truncate(max(0, most - added), direction="left")
        return list(self._backend.post_process(encoding, None, add_special_tokens).ids[:most])

    def render_chat(self, body: Conversation) -> str:
        if not self.chat_template:
            raise ApiError("messages", "this model has no chat template; use /v1/completions")
        if reserved := body.chat_template_kwargs.keys() & self._reserved_names:
            raise ApiError("chat_template_kwargs", f"{min(reserved)} cannot be set")
        try:
            text = self._wrapper.apply_chat_template(
                [message.for_template() for message in body.messages],
                tools=[tool.for_template() for tool in body.tools] or None,
                tokenize=False,
                add_generation_prompt=body.add_generation_prompt
                and not body.continue_final_message,
                continue_final_message=body.continue_final_message,
                **body.template_variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ApiError("messages", f"the chat template refused them: {error}") from error
        return str(text)

    def detokenizer(self, skip_special_tokens: bool) -> Detokenizer:
        continuation = partial(self.continuation, skip_special_tokens=skip_special_tokens)
        return Detokenizer(continuation, self._whole_texts[skip_special_tokens])

    def decode(self, tokens: list[int], skip_special_tokens: bool) -> str:
        if not self.present:
            return ""
        return str(self._backend.decode_batch([tokens], skip_special_tokens)[0])

    def continuation(self, tokens: list[int], skip_special_tokens: bool) -> str:
        """Their text in the middle of a longer one. At the start, some tokenizers drop a space."""
        if not self.present:
            return ""
        text: str = self._backend.decode(self._anchor + tokens, skip_special_tokens)
        return text[self._anchor_length :]

    def token_bytes(self, token: int) -> bytes:
        """Exact even where the token is only a piece of a character."""
        text = self.token_text(token)
        if REPLACEMENT not in text:
            return text.encode()
        piece = str(self._backend.id_to_token(token))
        if byte := re.fullmatch("<0x(..)>", piece):
            return bytes.fromhex(byte[1])
        return text.encode() if REPLACEMENT in piece else bytes(self._byte_of[c] for c in piece)

    def token_of(self, text: str) -> int | None:
        return self._backend.token_to_id(text) if self.present else None

    def pieces(self, tokens: list[int]) -> list[str]:
        """As the vocabulary spells them."""
        return [str(self._backend.id_to_token(token)) for token in tokens]

    def _use_template(self, template: str) -> None:
        self._wrapper.chat_template = template
        try:
            self._wrapper.apply_chat_template([{"role": "user", "content": ""}], tokenize=False)
        except TemplateSyntaxError as error:
            raise StartupError(f"chat_template, line {error.lineno}: {error.message}") from error
        except Exception:  # it has compiled, and may well refuse this conversation
            pass

    def _token_text(self, token: int) -> str:
        return self.continuation([token], False) if self.present else f"token_id:{token}"

    def _check(self, text: str, field: str) -> None:
        if not self.present:
            raise ApiError(field, "this model has no tokenizer; send token ids")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ApiError(field, f"character {error.start} is a lone surrogate") from error

    def _encoding(self, text: str, add_special_tokens: bool) -> Any:
        # Only the batch form lets go of the GIL, which the open streams need meanwhile.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]


@contextlib.contextmanager
def without_torch() -> Iterator[None]:
    """`transformers` takes 3 s and 200 MB more if, when first imported, it finds PyTorch."""
    if "transformers" in sys.modules:
        yield
        return
    # Or it would tell the operator that PyTorch is missing, and that no model can run.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    torch = sys.modules.get("torch")
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["torch"]
        if torch:
            sys.modules["torch"] = torch
