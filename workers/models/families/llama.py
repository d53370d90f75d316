"""Llama, and what shares its architecture, such as SmolLM2."""

from workers.models.families.decoder_config import ArchSpec, DecoderConfig


class LlamaConfig(DecoderConfig):
    ARCHITECTURE = "LlamaForCausalLM"

    attention_bias: bool = False
    mlp_bias: bool = False

    @property
    def design(self) -> ArchSpec:
        bias = self.attention_bias
        return ArchSpec(qkv_bias=bias, out_bias=bias, mlp_bias=self.mlp_bias)
