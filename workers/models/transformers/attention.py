"""The attention function that modelling code calls, and its way to the paged cache.

The cache pads every layer to the largest heads, repeats KV that layers share, and holds latent
attention expanded. So it may be larger than the model needs.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface

from workers.backends.attention import AttentionShape, ForwardBatch
from workers.models.transformers.errors import Unsupported
from workers.models.transformers.modules import configs_in

# No mask function has this name, so `transformers` builds no masks for it.
PAGED = "baton"
SINKS = "s_aux"  # the option that has a logit for each head


class AttentionCall(NamedTuple):
    """What a module passes to the attention interface. Tensors are `[1, head, token, dim]`."""

    module: nn.Module
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Any
    options: dict[str, Any]


# Returns `[1, token, head, dim]`.
AttentionHandler = Callable[[AttentionCall], Tensor]
# Not an argument of the forward pass, since some models do not pass theirs on to attention.
_handler: ContextVar[AttentionHandler] = ContextVar("attention handler")


@contextmanager
def attending_with(handler: AttentionHandler) -> Iterator[None]:
    """Send this thread's calls of `call_handler` to `handler`."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


def call_handler(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    return _handler.get()(AttentionCall(module, query, key, value, attention_mask, options)), None


AttentionInterface.register(PAGED, call_handler)


def set_attention(model: nn.Module, implementation: str) -> None:
    for config in configs_in(model):
        config._attn_implementation = implementation


class LayerShape(NamedTuple):
    """The sizes and options of one call of attention, which the cache takes for a layer."""

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    scale: float
    window: int | None
    soft_cap: float | None


def common_shape(layers: Sequence[LayerShape]) -> AttentionShape:
    """Find the least shape that every layer can be padded to."""
    if len({layer.soft_cap for layer in layers}) > 1:
        raise Unsupported("its layers have different soft caps")
    kv_heads = math.lcm(*(layer.kv_heads for layer in layers))
    group = max(math.ceil(layer.heads / kv_heads) for layer in layers)
    return AttentionShape(
        heads=kv_heads * group,
        kv_heads=kv_heads,
        head_dim=max(max(layer.key_dim, layer.value_dim) for layer in layers),
        scale=layers[0].scale,
        windows=tuple(layer.window for layer in layers),
        soft_cap=layers[0].soft_cap,
    )


class PagedAttention:
    """Handles the calls of one forward pass, the n-th of them with the cache's n-th layer.

    A layer that is smaller than the common shape has its KV heads repeated, and its queries and
    dimensions padded with zeros. That changes no result.
    """

    def __init__(
        self,
        layers: Sequence[LayerShape],
        shape: AttentionShape,
        batch: ForwardBatch,
        dtype: torch.dtype,
    ) -> None:
        self.calls = 0
        self._layers, self._shape, self._batch, self._dtype = layers, shape, batch, dtype

    def __call__(self, call: AttentionCall) -> Tensor:
        index, shape = self.calls, self._shape
        self.calls += 1
        layer = self._layers[index]
        query, key, value = (x[0].transpose(0, 1) for x in (call.query, call.key, call.value))
        if layer.scale != shape.scale:
            query = query * (layer.scale / shape.scale)
        # The query heads that read each of the layer's own KV heads, before and after padding.
        group, padded_group = layer.heads // layer.kv_heads, shape.heads // layer.kv_heads
        if (sinks := call.options.get(SINKS)) is not None:
            sinks = pad(sinks.float().view(-1, group), (0, padded_group - group)).flatten()
        if group < padded_group:
            by_kv_head = query.unflatten(1, (layer.kv_heads, group))
            query = pad(by_kv_head, (0, 0, 0, padded_group - group)).flatten(1, 2)
        if (repeats := shape.kv_heads // layer.kv_heads) > 1:
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        qkv = torch.cat([self._widened(x) for x in (query, key, value)], dim=1)
        out = self._batch.attend(index, qkv.flatten(1).to(self._dtype).contiguous(), sinks)
        out = out.view(1, -1, layer.kv_heads, padded_group, shape.head_dim)
        return out[..., :group, : layer.value_dim].flatten(2, 3).to(call.query.dtype).contiguous()

    def _widened(self, heads: Tensor) -> Tensor:
        missing = self._shape.head_dim - heads.shape[-1]
        return pad(heads, (0, missing)) if missing else heads
