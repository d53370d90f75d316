"""`bad_words` and `allowed_token_ids`, in the form that the sampler reads."""

from typing import NamedTuple

from cluster.api.openai.bodies import GenerationBody
from cluster.api.pipeline.validation import check_tokens
from cluster.api.protocol.errors import ApiError
from cluster.api.tokenization.tokenizer import Tokenizer
from workers.protocol.messages import ModelLimits

MAX_WORD_TOKENS = 64
MAX_TOTAL_TOKENS = 2048  # of all the words, each with a leading space and without


class TokenFilters(NamedTuple):
    """As in `SamplingParams`. A word of one token is left out of `allowed_tokens`."""

    allowed_tokens: bytes = b""
    bad_words: tuple[tuple[int, ...], ...] = ()


def token_filters_of(
    body: GenerationBody, tokenizer: Tokenizer, limits: ModelLimits
) -> TokenFilters:
    if not (body.bad_words or body.allowed_token_ids):
        return TokenFilters()
    words, vocab_size = _tokenized(body.bad_words, tokenizer), limits.vocab_size
    check_tokens("bad_words", [token for word in words for token in word], vocab_size)
    check_tokens("allowed_token_ids", body.allowed_token_ids or (), vocab_size)
    mask = bytearray(-(-vocab_size // 8))
    allowed = set(body.allowed_token_ids or range(vocab_size))
    allowed -= {word[0] for word in words if len(word) == 1}
    for token in allowed:
        mask[token >> 3] |= 1 << (token & 7)
    _require_a_choice(body, allowed - {word[-1] for word in words}, limits)
    longer = tuple(word for word in words if len(word) > 1)
    return TokenFilters(bytes(mask) if len(allowed) < vocab_size else b"", longer)


def _tokenized(texts: list[str], tokenizer: Tokenizer) -> list[tuple[int, ...]]:
    """A word has other tokens after a space, and both forms are banned."""
    forms = [
        form
        for text in texts
        for form in ([text] if text.isspace() else [text.lstrip(), " " + text.lstrip()])
    ]
    encoded = (tokenizer.encode(form, False, "bad_words", MAX_TOTAL_TOKENS) for form in forms)
    words = sorted({tuple(tokens) for tokens in encoded if tokens})
    if any(len(word) > MAX_WORD_TOKENS for word in words):
        raise ApiError("bad_words", f"each may have {MAX_WORD_TOKENS} tokens")
    if sum(map(len, words)) > MAX_TOTAL_TOKENS:
        raise ApiError(
            "bad_words",
            f"with and without a leading space, they may have {MAX_TOTAL_TOKENS} tokens in all",
        )
    return words


def _require_a_choice(body: GenerationBody, never_banned: set[int], limits: ModelLimits) -> None:
    """Or a draw could find every token banned, and would have to give one of them."""
    if body.min_tokens or body.use_beam_search:
        never_banned = never_banned.difference(
            body.stop_token_ids, () if body.ignore_eos else limits.eos_tokens
        )
    if len(never_banned) < (needed := body.n if body.use_beam_search else 1):
        raise ApiError(
            "allowed_token_ids" if body.allowed_token_ids else "bad_words",
            f"at least {needed} of the tokens must be free at every step, and {len(never_banned)}"
            " are. One that ends a bad word is not, nor is a stop token under min_tokens or in a"
            " beam search",
        )
