"""Learns a model's structure by running its shrunken copy on a few tokens."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedModel
from transformers.masking_utils import eager_mask
from transformers.utils.generic import ModelOutput

from workers.backends.attention import AttentionShape
from workers.models.transformers.attention import (
    PAGED,
    SINKS,
    AttentionCall,
    LayerShape,
    attending_with,
    call_handler,
    common_shape,
    set_attention,
)
from workers.models.transformers.errors import Unsupported
from workers.models.transformers.shrinking import LowRankLinear

# Like `PAGED`, but `transformers` builds masks for it.
TRACED = "baton_traced"
TOKENS = 5
# The other tensors that attention may be given. It reads only the first.
KNOWN_TENSORS = {SINKS, "position_ids", "cache_position"}

# Whether a query sees a key, from the indices of the sequence, the head, the query and the key.
MaskRule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
# By a mask's memory. So a view of a mask has its rule, and a mask computed from it has none.
_rules: WeakKeyDictionary[torch.UntypedStorage, MaskRule] = WeakKeyDictionary()


class TracedStructure(NamedTuple):
    """What serving a model needs to know of its modelling code. Modules go by their names."""

    layers: tuple[LayerShape, ...]
    shape: AttentionShape
    attention_modules: frozenset[str]
    body: str  # the module that computes the final hidden states, before the head
    body_output: type[ModelOutput]
    hidden_size: int
    vocab_size: int
    # Linear layers that are only ever called, so that a back end's may take their place.
    replaceable_linears: frozenset[str]


def trace(model: PreTrainedModel, context: int) -> TracedStructure:
    """Find the structure of a shrunken copy, or raise `Unsupported`."""
    names = {module: name for name, module in model.named_modules()}
    outputs: dict[str, Any] = {}
    hooks = [
        module.register_forward_hook(lambda own, _, output: outputs.update({names[own]: output}))
        for module in names
        if isinstance(module, PreTrainedModel) and module is not model
    ]
    set_attention(model, TRACED)
    calls, result = _record_calls(model, torch.arange(TOKENS), use_cache=False)
    for hook in hooks:
        hook.remove()
    if not calls or not outputs:
        raise Unsupported("its code does not attend through the attention interface")
    if result.logits.shape[:-1] != (1, TOKENS):
        raise Unsupported("it does not give one row of logits for each token")
    window_of = cache(partial(_window_of, context=context))
    layers = tuple(_layer_shape(call, window_of) for call in calls)
    body, output = outputs.popitem()  # the outermost is the last to return
    linears = {name: own for own, name in names.items() if isinstance(own, LowRankLinear)}
    return TracedStructure(
        layers,
        common_shape(layers),
        frozenset(names[call.module] for call in calls),
        body,
        type(output),
        output.last_hidden_state.shape[-1],
        result.logits.shape[-1],
        frozenset(n for n, own in linears.items() if own.was_called and not own.was_inspected),
    )


def check_length_independence(
    model: PreTrainedModel, structure: TracedStructure, context: int
) -> None:
    """Refuse code whose queries or keys change with the length of a sequence, or of another.

    A short comparison would miss that. Code can learn of a length from the greatest position in
    its batch or from its cache, so the second pass has both at the end of the context.
    """
    body = model.get_submodule(structure.body)
    set_attention(model, PAGED)
    positions = torch.arange(TOKENS)
    near, _ = _record_calls(body, positions, use_cache=False)
    positions[-1] = context - 1
    parameters = inspect.signature(body.forward).parameters
    argument = "cache" if "cache" in parameters else "past_key_values"  # its earlier name
    far, _ = _record_calls(body, positions, **{argument: _LongCache(max(0, context - TOKENS))})
    for short, long in zip(near, far, strict=True):
        for ours, theirs in (short.query, long.query), (short.key, long.key):
            if not torch.allclose(ours[:, :, :-1], theirs[:, :, :-1], rtol=1e-3, atol=1e-3):
                raise Unsupported("its queries or keys change as a sequence grows")


class _LongCache(DynamicCache):
    """A cache that claims a length, and holds nothing."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._claimed_length = length

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._claimed_length

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return key_states, value_states


def _record_calls(
    module: torch.nn.Module, positions: Tensor, **arguments: Any
) -> tuple[list[AttentionCall], Any]:
    """Run with an attention that returns zeros, so that no token affects another."""
    calls = []

    def record(call: AttentionCall) -> Tensor:
        _check_options(call)
        calls.append(call)
        sequences, heads, tokens, _ = call.query.shape
        return call.query.new_zeros(sequences, tokens, heads, call.value.shape[-1])

    tokens = torch.arange(TOKENS) + TOKENS  # the lowest ids are often special
    with attending_with(record):
        return calls, module(input_ids=tokens[None], position_ids=positions[None], **arguments)


def _check_options(call: AttentionCall) -> None:
    for name, value in call.options.items():
        if isinstance(value, Tensor) and name not in KNOWN_TENSORS:
            raise Unsupported(f"its attention takes {name}, which paged attention does not")
    if any((len(x), x.shape[2]) != (1, TOKENS) for x in (call.query, call.key, call.value)):
        raise Unsupported("its attention does not have one query and one key for each token")


def _layer_shape(call: AttentionCall, window_of: Callable[[MaskRule], int | None]) -> LayerShape:
    rule = _rules.get(call.mask.untyped_storage()) if isinstance(call.mask, Tensor) else None
    if rule is None:
        raise Unsupported("its attention has no causal mask, or one of its own making")
    _, heads, _, key_dim = call.query.shape
    scale = call.options.get("scaling")
    return LayerShape(
        heads,
        call.key.shape[1],
        key_dim,
        call.value.shape[-1],
        float(key_dim**-0.5 if scale is None else scale),
        window_of(rule),
        call.options.get("softcap") or None,
    )


def _window_of(rule: MaskRule, context: int) -> int | None:
    """Read a window from the rows of a mask at the ends and the middle of the whole context."""
    keys, zero = torch.arange(context), torch.tensor(0)

    def row(query: int) -> Tensor:
        try:
            return rule(zero, zero, torch.tensor(query), keys)
        except IndexError as error:  # it looks up something for each of the traced tokens
            raise Unsupported("its mask depends on more than positions") from error

    window = int(row(context - 1).sum())
    for query in 0, context // 2, context - 2, context - 1:
        if not torch.equal(row(query), (keys <= query) & (keys > query - window)):
            raise Unsupported("its attention is neither causal nor a causal sliding window")
    return window if window < context else None


def _mask_with_rule(mask_function: MaskRule, **options: Any) -> Tensor:
    mask = eager_mask(mask_function=mask_function, **options)
    if mask is not None:
        _rules[mask.untyped_storage()] = mask_function
    return mask


AttentionInterface.register(TRACED, call_handler)
AttentionMaskInterface.register(TRACED, _mask_with_rule)
