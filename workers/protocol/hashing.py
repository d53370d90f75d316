"""Block hashes. Each covers the prompt's cache key and every token up to its block's end."""

from array import array
from hashlib import sha256

from kvtransfer.prompt import Prompt

HASH_BYTES = 16


def extend_hashes(hashes: list[bytes], prompt: Prompt, tokens: list[int], block_size: int) -> None:
    """Append the hash of each full block that has none yet. `tokens` begin with the prompt's."""
    start = len(hashes) * block_size
    while (end := start + block_size) <= len(tokens):
        # The first byte keeps a crafted salt from hashing like a block.
        parent = hashes[-1] if hashes else sha256(b"s" + prompt.cache_key).digest()[:HASH_BYTES]
        hashes.append(sha256(b"b" + parent + array("I", tokens[start:end])).digest()[:HASH_BYTES])
        start = end


def block_hashes(prompt: Prompt, block_size: int) -> list[bytes]:
    hashes: list[bytes] = []
    extend_hashes(hashes, prompt, prompt.tokens, block_size)
    return hashes
