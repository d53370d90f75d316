"""`bad_words` and `allowed_token_ids`, in the form that the sampler reads."""

from collections.abc import Sequence
from typing import NamedTuple

from cluster.api.pipeline.validation import check_tokens, stop_tokens_of
from cluster.api.protocol.errors import ApiError
from cluster.api.protocol.requests import GenerationRequest
from cluster.api.tokenization.tokenizer import Tokenizer
from workers.protocol.messages import ModelLimits

MAX_WORD_TOKENS = 64
MAX_TOTAL_TOKENS = 2048  # of all the words, each with a leading space and without


class TokenFilters(NamedTuple):
    """The two fields of `SamplingParams` that forbid tokens."""

    allowed_tokens: bytes  # without the bad words of one token
    bad_words: tuple[tuple[int, ...], ...]


def token_filters_of(
    request: GenerationRequest, tokenizer: Tokenizer, limits: ModelLimits
) -> TokenFilters | None:
    options = request.sampling
    if not (options.bad_words or options.allowed_token_ids):
        return None
    words, vocab_size = _tokenized(options.bad_words, tokenizer), limits.vocab_size
    check_tokens("bad_words", [token for word in words for token in word], vocab_size)
    check_tokens("allowed_token_ids", options.allowed_token_ids, vocab_size)
    mask = bytearray((vocab_size + 7) // 8)
    allowed = set(options.allowed_token_ids or range(vocab_size))
    allowed -= {word[0] for word in words if len(word) == 1}
    for token in allowed:
        mask[token >> 3] |= 1 << (token & 7)
    _require_a_choice(request, allowed - {word[-1] for word in words}, limits)
    longer = tuple(word for word in words if len(word) > 1)
    return TokenFilters(bytes(mask) if len(allowed) < vocab_size else b"", longer)


def _tokenized(texts: Sequence[str], tokenizer: Tokenizer) -> list[tuple[int, ...]]:
    """A word has other tokens after a space, and both forms are banned.

    vLLM bans the second only if it has as many tokens as the first.
    """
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


def _require_a_choice(
    request: GenerationRequest, never_banned: set[int], limits: ModelLimits
) -> None:
    """Refuse filters under which a step could find every token banned."""
    options = request.sampling
    if request.min_tokens or options.use_beam_search:
        never_banned = never_banned - stop_tokens_of(request, limits)
    needed = request.n if options.use_beam_search else 1
    if len(never_banned) < needed:
        raise ApiError(
            "allowed_token_ids" if options.allowed_token_ids else "bad_words",
            f"at least {needed} of the tokens must be free at every step, and {len(never_banned)}"
            " are. One that ends a bad word is not, nor is a stop token under min_tokens or in a"
            " beam search",
        )
