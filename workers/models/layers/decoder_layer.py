"""One rank's slice of a layer of `Decoder`."""

from typing import NamedTuple

import torch
from torch import Tensor

from workers.backends.base import Linear
from workers.models.families.decoder_config import DecoderConfig, MoEConfig
from workers.models.weights.reader import WeightReader
from workers.models.weights.shards import even_shard, head_shards


class Norm(NamedTuple):
    """The last arguments of a back end's norms."""

    weight: Tensor
    eps: float
    plus_one: bool


def load_norm(config: DecoderConfig, weights: WeightReader, name: str, size: int) -> Norm:
    weight = weights.tensor(f"{name}.weight", size)
    return Norm(weight, config.rms_norm_eps, config.design.norms_plus_one)


class Layer:
    """`qkv` gives this rank's heads. `out` and `mlp` give the sum over all ranks."""

    def __init__(
        self,
        config: DecoderConfig,
        weights: WeightReader,
        name: str,
        qkv_inputs: int,
        mixture: MoEConfig | None = None,
    ) -> None:
        design, shape, hidden = config.design, config.shape, config.hidden_size
        backend, attn = weights.backend, f"{name}.self_attn"

        def norm(own: str, size: int = hidden) -> Norm:
            return load_norm(config, weights, f"{name}.{own}", size)

        def then_norm(linear: Linear, after: Norm) -> Linear:
            return lambda x: backend.rms_norm(linear(x), *after)

        q, kv = head_shards(shape, weights.ranks)
        qkv = {f"{attn}.{x}_proj": q if x == "q" else kv for x in "qkv"}
        self.attention_norm = norm("input_layernorm")
        self.qkv = weights.linear(qkv, qkv_inputs, design.qkv_bias)
        self.head_norms = [
            norm(f"self_attn.{x}_norm", shape.head_dim) for x in "qk" if design.head_norms
        ]
        self.out = weights.row_parallel_linear(f"{attn}.o_proj", hidden, q, design.out_bias)
        self.mlp_norm = norm("post_attention_layernorm")
        self.mlp = (
            _mixture(mixture, weights, f"{name}.{mixture.block}", hidden)
            if mixture
            else _mlp(config, weights, f"{name}.mlp")
        )
        if design.output_norms:  # and then `post_attention_layernorm` means what it says
            self.out = then_norm(self.out, self.mlp_norm)
            self.mlp_norm = norm("pre_feedforward_layernorm")
            self.mlp = then_norm(self.mlp, norm("post_feedforward_layernorm"))


def _mlp(config: DecoderConfig, weights: WeightReader, name: str) -> Linear:
    hidden, inner = config.hidden_size, even_shard(config.intermediate_size, weights.ranks)
    design = config.design
    gate_up = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
    gated = weights.gated_linear(gate_up, hidden, design.mlp_bias, design.activation)
    down = weights.row_parallel_linear(f"{name}.down_proj", hidden, inner, design.mlp_bias)
    return lambda x: down(gated(x))


def _mixture(mixture: MoEConfig, weights: WeightReader, name: str, hidden: int) -> Linear:
    ranks = weights.ranks
    router = weights.linear({f"{name}.gate": mixture.experts}, hidden, bias=False)
    names = [f"{name}.experts.{expert}" for expert in range(mixture.experts)]
    inner = even_shard(mixture.inner_size, ranks)
    experts = weights.experts(names, mixture.projections, inner, hidden)

    def mix(x: Tensor) -> Tensor:
        shares, chosen = router(x).softmax(-1, dtype=torch.float32).topk(mixture.chosen)
        if mixture.renormalises:
            shares /= shares.sum(-1, keepdim=True)
        return ranks.sum(torch.bmm(shares.to(x.dtype)[:, None], experts(x, chosen))[:, 0])

    return mix
