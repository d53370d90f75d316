"""Hand-built chunks through a back end's executor, with each token judged by `transformers`."""

import random
from functools import cache

import numpy as np
import torch

from kvtransfer.blocks import blocks_for
from tests.support.chunks import Chunk, batch_of
from tests.support.models import CONTEXT, prompt_of
from tests.support.reference import TOLERANCE, reference_logprobs
from workers.backends.attention import KVStore
from workers.config.settings import WorkerConfig
from workers.core.scheduler.tree import ROOT, Tree
from workers.models.loading.model_source import ModelSource

POOL_TOKENS = 4096
DRAFTS = Tree((ROOT, ROOT, 0, 0, 1, 2, 2, 5))


def random_tree(nodes, seed=0):
    """Deep and bushy, with parents far from their children."""
    pick = random.Random(seed)
    return Tree(tuple(pick.randrange(max(ROOT, node - 6), node) for node in range(nodes)))


# Each is one step. A sequence is its tokens before the tree, how many are cached, and the tree.
ORDINARY = [(37, 0, None), (41, 40, None), (70, 33, None), (30, 25, None)]
STEPS = {
    "items": [(prefix, 0, Tree.of_paths([3, 1, 5, 2])) for prefix in (1, 5, 16, 23, 60)],
    "items on a cached query": [(n, n - n % 2, Tree.of_paths([4, 30, 1, 9])) for n in (3, 32, 75)],
    "items past the context": [(CONTEXT - 5, 300, Tree.of_paths([5, 2, 4] * 2))],
    # Enough for FlashInfer to skip even its largest tile of keys.
    "many items": [(41, 3, Tree.of_paths([5, 1, 12, 27] * 24)), ORDINARY[1]],
    "drafts": [(n, n - 1, DRAFTS) for n in (1, 7, 15, 26, 90)] + [(48, 48, DRAFTS)],
    "a deep tree": [(20, 20, random_tree(150))],
    "chains": [
        (n, n - 1, Tree.chain(length)) for n, length in [(1, 1), (14, 4), (29, 8), (50, 15)]
    ],
    "everything": [
        *ORDINARY[:2],
        (30, 29, DRAFTS),
        (150, 2, Tree.of_paths([2, 11, 3])),
        *ORDINARY[2:],
        (9, 0, random_tree(21)),
        (9, 4, Tree.chain(3)),
        (33, 33, Tree.of_paths([1, 1])),
    ],
}


class Bench:
    """One model on a back end, with pools of NaN whose blocks are handed out in no order."""

    @torch.inference_mode()
    def __init__(self, folder, backend, block_size=16, vectors=False):
        """With `vectors`, the executor's inputs are one-hot in place of ids."""
        source = ModelSource(WorkerConfig(model=folder))
        self.folder, self.backend = folder, backend
        self.model, _ = source.load(backend)
        layouts, blocks = source.shape.pools("model"), POOL_TOKENS // block_size
        like = torch.empty(0, dtype=backend.dtype, device=backend.device)
        self.store = KVStore(layouts, dict.fromkeys(layouts, blocks), block_size, like)
        self.reset()
        self._width = source.limits.vocab_size if vectors else 0
        forward = self._forward_vectors if vectors else self.model.forward
        self._execute = backend.executor(forward, source.shape, self.store, CONTEXT, self._width)

    @torch.inference_mode()
    def reset(self):
        """Frees every block."""
        self._free = {}
        for seed, (pool, tensor) in enumerate(self.store.pools.items()):
            blocks = len(tensor.fill_(torch.nan)) - 1
            self._free[pool] = random.Random(seed).sample(range(blocks), blocks)

    def _forward_vectors(self, vectors, batch):
        assert vectors.dtype == self.backend.dtype and vectors.shape[1:] == (self._width,)
        return self.model.forward(vectors.argmax(1), batch)

    def allocate(self, tokens):
        count = blocks_for(tokens, self.store.block_size)
        return {pool: [free.pop() for _ in range(count)] for pool, free in self._free.items()}

    def chunk(self, table, tokens, start, tree=None):
        """Of `tokens` from `start` on."""
        return Chunk(start, len(tokens), table, tokens[start:], tree)

    def warm_up(self):
        self.run([self.chunk(self.allocate(2), [0, 0], 0)])

    def prepare(self, sequences):
        """Compute what is cached. Returns the chunks of the step, and all the tokens of each."""
        chunks, texts = [], []
        for seed, (prefix, cached, tree) in enumerate(sequences):
            texts.append(prompt_of(prefix + len(tree or ()), seed))
            table = self.allocate(len(texts[-1]))
            if cached:
                self.run([self.chunk(table, texts[-1][:cached], 0)])
            chunks.append(self.chunk(table, texts[-1], cached, tree))
        return chunks, texts

    @torch.inference_mode()
    def run(self, chunks):
        inputs = self.backend.upload(np.array([t for chunk in chunks for t in chunk.tokens]))
        if self._width:
            ids = torch.arange(self._width, device=inputs.device)
            inputs = (inputs[:, None] == ids).to(self.backend.dtype)
        return self._execute(batch_of(self.store, chunks), inputs)

    @torch.inference_mode()
    def check(self, chunks, texts, hidden):
        ours = self.model.logits(hidden).float().log_softmax(-1).cpu()
        exact = self._reference(chunks, texts, torch.float32)
        if self.backend.dtype == torch.float32:
            torch.testing.assert_close(ours, exact, atol=TOLERANCE, rtol=0)
            return
        theirs = self._reference(chunks, texts, self.backend.dtype)
        our_errors, their_errors = ((x - exact).abs().mean(1) for x in (ours, theirs))
        assert our_errors.mean() <= 2 * their_errors.mean()
        assert our_errors.max() <= 3 * their_errors.max()  # or one wrong token hides in the mean

    def compare(self, sequences):
        chunks, texts = self.prepare(sequences)
        self.check(chunks, texts, self.run(chunks))

    def _reference(self, chunks, texts, dtype):
        return torch.cat(
            [
                _path_by_path(self.folder, tuple(text), chunk.tree or Tree(()), dtype)[
                    chunk.start :
                ]
                for chunk, text in zip(chunks, texts, strict=True)
            ]
        )


@cache
def _path_by_path(folder, text, tree, dtype):
    """The logprobs after each token, from one run on the prefix and the path to each leaf."""
    base = len(text) - len(tree)
    rows = {}
    for leaf in set(range(ROOT, len(tree))) - set(tree.parents):
        slots = [*range(base), *(base + node for node in tree.path_to(leaf))]
        first, *rest = (text[slot] for slot in slots)
        rows.update(zip(slots, reference_logprobs(folder, [first], [*rest, 0], dtype), strict=True))
    return torch.stack([rows[slot] for slot in range(len(text))])


def compare_alternating(target, draft):
    """Every result of the target is read only after the draft has run, and the reverse."""
    decodes = [(n, n - 1, None) for n in (5, 17, 40)]
    for first, second in (target, draft), (draft, target):
        for sequences in decodes, STEPS["drafts"]:
            step, other_step = first.prepare(sequences), second.prepare(decodes[::-1])
            hidden, other_hidden = first.run(step[0]), second.run(other_step[0])
            first.check(*step, hidden)
            second.check(*other_step, other_hidden)


def compare_after_rejected_drafts(bench):
    text = prompt_of(28)
    table = bench.allocate(32)
    bench.run([bench.chunk(table, text[:20] + prompt_of(len(DRAFTS)), 0, DRAFTS)])
    for start, end, tree in (20, 21, None), (21, 24, None), (24, 27, Tree.of_paths([1, 2])):
        chunks = [bench.chunk(table, text[:end], start, tree)]
        bench.check(chunks, [text[:end]], bench.run(chunks))
