"""The models to measure, and the least work that each needs."""

from dataclasses import dataclass
from pathlib import Path

from transformers import LlamaConfig


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    vocab_size: int
    # The sizes of the measurements.
    batch: int
    prefill_tokens: int
    context_tokens: int
    steps: int

    @property
    def kv_width(self) -> int:
        return 2 * self.kv_heads * self.hidden // self.heads

    @property
    def layer_weights(self) -> int:
        return self.layers * self.hidden * (2 * self.hidden + self.kv_width + 3 * self.inner)

    def decode_elements(self, sequences: int) -> int:
        """What one step must read: every matrix, and the KV of every prompt."""
        kv = sequences * self.context_tokens * self.layers * self.kv_width
        return self.layer_weights + self.vocab_size * self.hidden + kv

    def prefill_flops(self, tokens: int) -> int:
        """The linear layers, and the causal half of attention."""
        return 2 * tokens * (self.layer_weights + self.layers * tokens * self.hidden)

    def save_config(self, folder: Path) -> None:
        config = {
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.inner,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocab_size,
            "max_position_embeddings": 131_072,
            "dtype": "bfloat16",
        }
        LlamaConfig.from_dict(config).save_pretrained(folder)


SHAPES = {
    "llama-3.1-8b": Shape(32, 4096, 14_336, 32, 8, 128_256, 256, 4096, 256, 40),
    "tiny": Shape(2, 128, 256, 2, 1, 512, 8, 128, 32, 4),
}
