"""A `transformers` model behind Baton's `Model` interface."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from workers.backends.attention import ForwardBatch
from workers.models.base import LayerHook, Model
from workers.models.quantization.base import BytesPerWeight
from workers.models.transformers.attention import (
    PAGED,
    PagedAttention,
    attending_with,
    set_attention,
)
from workers.models.transformers.config import config_digest
from workers.models.transformers.modules import build_empty, configs_in, with_forward
from workers.models.transformers.tracing import TracedStructure


class TransformersModel(Model):
    """Runs the modelling code on a step's rows as one sequence, with positions and no cache."""

    is_capturable = False

    @staticmethod
    def layer_bytes(config: PreTrainedConfig, sizes: BytesPerWeight, tp_size: int) -> float:
        """Count every parameter outside the embedding and the head."""
        model = build_empty(config, torch.float32)
        tables = model.get_input_embeddings(), model.get_output_embeddings()
        in_tables = {parameter for table in tables if table for parameter in table.parameters()}
        # Every matrix is loaded in the back end's dtype at first, which is the size of an expert's.
        return sizes.expert * sum(p.numel() for p in set(model.parameters()) - in_tables)

    def __init__(
        self, model: PreTrainedModel, structure: TracedStructure, dtype: torch.dtype
    ) -> None:
        set_attention(model, PAGED)
        for config in configs_in(model):
            # On some steps `auto` copies weights for each token, which no trial step would measure.
            if config._experts_implementation == "auto":
                config._experts_implementation = "grouped_mm"
        self.hidden_size = structure.hidden_size
        self._model, self._structure, self._dtype = model, structure, dtype
        self._body = model.get_submodule(structure.body)

        def skip_body(*_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
            return structure.body_output(last_hidden_state=inputs_embeds)

        # `logits` calls the model's own `forward`, which may scale and cap them. In this copy the
        # body returns its input, so hidden states that go in as embeddings reach the head as is.
        self._head: nn.Module = with_forward(model, structure.body, skip_body)

    @property
    def identity(self) -> dict[str, str]:
        return {
            "transformers": transformers.__version__,
            "architecture": config_digest(self._model.config),
        }

    def embed(self, tokens: Tensor) -> Tensor:
        embeddings: Tensor = self._model.get_input_embeddings()(tokens)
        return embeddings

    def forward(self, tokens: Tensor, batch: ForwardBatch, hook: LayerHook | None = None) -> Tensor:
        assert hook is None, "the residual stream is the modelling code's own"
        layers = self._structure.layers
        attention = PagedAttention(layers, self._structure.shape, batch, self._dtype)
        with attending_with(attention):
            output = self._body(
                input_ids=tokens[None], position_ids=batch.positions[None], use_cache=False
            )
        assert attention.calls == len(layers), "a layer has left a gap in its cache"
        hidden: Tensor = output.last_hidden_state[0]
        return hidden.to(self._dtype)

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._head(inputs_embeds=hidden[None], use_cache=False).logits[0]
        return logits.to(self._dtype).contiguous()
