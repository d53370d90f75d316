"""A model's first and last layers, which map between tokens and hidden states."""

import torch
from torch import Tensor

from workers.models.layers.loader import LayerLoader
from workers.models.weights.shards import vocabulary_shard

HEAD = "lm_head"


class VocabParallelEmbedding:
    """The token embedding and the LM head, which may be tied. The ranks divide the vocabulary."""

    def __init__(
        self, loader: LayerLoader, module: str, vocab_size: int, hidden_size: int, is_tied: bool
    ) -> None:
        reader, backend = loader.reader, loader.backend
        self._ranks, self._vocab_size = loader.ranks, vocab_size
        self._shard = shard = vocabulary_shard(vocab_size, loader.ranks)
        has_head = reader.has(f"{HEAD}.weight")
        # Of two tied tensors, `safetensors` keeps the first by name.
        if (
            is_tied
            and has_head
            and not (reader.has(f"{module}.weight") or loader.is_quantized(HEAD))
        ):
            module, has_head = HEAD, False
        table = reader.tensor(f"{module}.weight", shard, hidden_size)
        embedding = backend.embedding(table)
        self._look_up = embedding.look_up
        if is_tied and not has_head:
            self._head = embedding.as_linear()
        elif is_tied and not loader.is_quantized(HEAD):
            # `transformers` prefers a head in the checkpoint to a config that says it is tied.
            head = reader.tensor(f"{HEAD}.weight", shard, hidden_size)
            is_copy = torch.equal(head, table)
            self._head = embedding.as_linear() if is_copy else backend.linear(head, None)
        else:
            self._head = loader.linear({HEAD: shard}, hidden_size, bias=False)

    def embed(self, tokens: Tensor) -> Tensor:
        ranks, rows_per_rank = self._ranks, self._shard.padded_size
        if ranks.tp_size == 1:
            return self._look_up(tokens)
        rows = tokens - ranks.rank * rows_per_rank
        clamped = rows.clamp(0, rows_per_rank - 1)
        # A rank gives zeros for the tokens that are another's.
        return ranks.sum(self._look_up(clamped).masked_fill_((clamped != rows)[:, None], 0))

    def logits(self, hidden: Tensor) -> Tensor:
        if self._ranks.tp_size == 1:
            return self._head(hidden)
        return self._ranks.gather(self._head(hidden))[:, : self._vocab_size].contiguous()
