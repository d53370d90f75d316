"""Llama, and what shares its architecture, such as SmolLM2."""

from dataclasses import replace

from workers.models.families.decoder_config import DecoderConfig
from workers.models.layers.attention import SelfAttentionSpec
from workers.models.layers.base import FeedForwardSpec
from workers.models.layers.gated_mlp import GatedMLPSpec


class LlamaConfig(DecoderConfig):
    """The plain decoder, with optional biases."""

    ARCHITECTURE = "LlamaForCausalLM"

    attention_bias: bool = False
    mlp_bias: bool = False

    def mixer(self, index: int) -> SelfAttentionSpec:
        bias = self.attention_bias
        return replace(self.attention(index), qkv_bias=bias, output_bias=bias)

    def feed_forward(self, index: int) -> FeedForwardSpec:
        return GatedMLPSpec(self.hidden_size, self.intermediate_size, bias=self.mlp_bias)
