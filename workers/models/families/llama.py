"""Llama, and what shares its architecture, such as SmolLM2."""

from workers.models.families.decoder_config import DecoderConfig, Design


class LlamaConfig(DecoderConfig):
    ARCHITECTURE = "LlamaForCausalLM"

    attention_bias: bool = False
    mlp_bias: bool = False

    @property
    def design(self) -> Design:
        bias = self.attention_bias
        return Design(qkv_bias=bias, out_bias=bias, mlp_bias=self.mlp_bias)
