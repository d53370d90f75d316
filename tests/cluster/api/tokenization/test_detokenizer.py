"""The detokenizer's work for each token is bounded."""

import pytest

from cluster.api.tokenization.detokenizer import RELEASE_EVERY_TOKENS, Detokenizer


@pytest.mark.parametrize(
    "pieces",
    [
        [b"\xef", b"\xbf", b"\xbd"],
        ["\ufffd".encode()],
        [b"\x80"],
        [b"\xf0", b"\x9f"],
        [b"\xbf\xbd\xef"],
        [b"\xb8\x80\xe4"],  # the end of one character and the start of the next
    ],
)
def test_a_long_run_of_replacement_characters_is_not_decoded_again_and_again(pieces):
    vocabulary, lengths = [*pieces, b"\xf0\x9f", b"\x98", b"\x80"], []

    def decode(tokens):
        lengths.append(len(tokens))
        return b"".join(vocabulary[token] for token in tokens).decode(errors="replace")

    for count in range(200, 200 + RELEASE_EVERY_TOKENS):
        tokens = [at % len(pieces) for at in range(count)] + [-3, -2, -1]
        whole, detokenizer = decode(tokens), Detokenizer(decode, {})
        lengths.clear()
        assert "".join(map(detokenizer.push, tokens)) + detokenizer.flush() == whole
        assert max(lengths) <= RELEASE_EVERY_TOKENS
