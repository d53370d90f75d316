"""Block hashes. Each covers the salt and every token up to its block's end."""

from array import array
from hashlib import sha256

HASH_BYTES = 16


def extend_hashes(hashes: list[bytes], tokens: list[int], salt: str, block_size: int) -> None:
    """Append the hash of each whole block of `tokens` that has none yet."""
    for start in range(len(hashes) * block_size, len(tokens) - block_size + 1, block_size):
        # The first byte keeps a crafted salt from hashing like a block.
        parent = hashes[-1] if hashes else _digest(b"s" + salt.encode())
        block = array("I", tokens[start : start + block_size]).tobytes()
        hashes.append(_digest(b"b" + parent + block))


def block_hashes(tokens: list[int], salt: str, block_size: int) -> list[bytes]:
    hashes: list[bytes] = []
    extend_hashes(hashes, tokens, salt, block_size)
    return hashes


def _digest(data: bytes) -> bytes:
    return sha256(data).digest()[:HASH_BYTES]
