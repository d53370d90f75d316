"""A model's vocabulary, as llguidance needs it."""

from pathlib import Path

from llguidance import LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer

from workers.models.loading.vocabulary import tokenizer_json


def load_vocabulary(folder: Path, vocab_size: int, eos_tokens: list[int]) -> LLTokenizer:
    tokenizer = Tokenizer.from_str(tokenizer_json(folder))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    size = max(vocab_size, tokenizer.get_vocab_size())
    text = tokenizer.to_str()
    del tokenizer
    own = LLTokenizer(text, size, eos_tokens, slices=[])
    return LLTokenizer(TokenizerWrapper(_LiteralTokenizer(own)), eos_token=eos_tokens)


class _LiteralTokenizer:
    """Tokenizes the text that a grammar forces, such that the grammar accepts the tokens.

    To llguidance, every added token of the form `<...>` is special, and matches only its id. But
    the model's tokenizer gives that token for its text, and may also normalize the text.
    """

    bos_token_id = None

    def __init__(self, own: LLTokenizer) -> None:
        self._own = own
        self.eos_token_id = own.eos_token
        self.tokens = [own.decode_bytes([token]) for token in range(own.vocab_size)]
        self.special_token_ids = list(filter(own.is_special_token, range(own.vocab_size)))

    def __call__(self, text: bytes) -> list[int]:
        own = self._own
        tokens = own.tokenize_bytes(text)
        if own.decode_bytes(tokens) == text and not any(map(own.is_special_token, tokens)):
            return tokens
        return own.greedy_tokenize(text.decode())
