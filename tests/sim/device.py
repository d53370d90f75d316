"""What the model runner and the draft runners do with a step, on the stand-in model."""

from collections import Counter
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tests.sim.model import VOCAB_SIZE, Chunk, StateUse, echoed
from workers.core.cache.state_table import NO_STATE
from workers.core.drafts.tree_search import TreeSearch
from workers.core.scheduler.adapter_slots import NO_ADAPTER
from workers.core.scheduler.sampling import BAD_WORDS, GRAMMAR, PENALTIES, READS_HISTORY
from workers.core.scheduler.step import LabelLogprobs, SampleResult, StepResult
from workers.core.scheduler.verifier import kv_moves
from workers.protocol.capacity import DRAFT, TARGET
from workers.protocol.requests import Sample


class Row(NamedTuple):
    """One row of a `SampleBatch`."""

    slot: int
    chunk: int
    row: int
    position: int
    features: int
    count_row: int
    request: object
    known: list | None  # the request's tokens at the launch, if the row reads them
    unseen: list
    shift_source: int


class Launch:
    """A step with all that the runner reads of the scheduler's memory as it launches it."""

    def __init__(self, step, state_pool=None):
        self.step = step
        self.chunks = {
            TARGET: chunks_of(step.batch, step.tokens, state_pool) if step.batch else [],
            DRAFT: chunks_of(step.draft.batch, step.draft.tokens) if step.draft else [],
        }
        self.draft_batch = step.draft and step.draft.batch
        batches = step.batch, self.draft_batch
        self.copies = [copy for batch in batches if batch for copy in copies_of(batch)]
        self.search_roots = rows_of(step.search and step.search.roots.samples)
        self.samples, self.top_k = rows_of(step.samples), rows_of(step.top_k)
        drafting = {self.samples[root].slot for root in step.drafts.roots} if step.drafts else ()
        guided = {row.slot: row for row in reversed(self.samples) if row.features & GRAMMAR}
        self.late_slots = [
            slot
            for slot, root in guided.items()
            if root.request.guide.is_late(root.position, has_drafts=slot in drafting)
        ]

    def shift(self, accepted):
        """Move on by the drafts that the step before has accepted, by its sampled rows."""
        for model, batch in (TARGET, self.step.batch), (DRAFT, self.draft_batch):
            for index, (source, limit) in enumerate(shifts_of(batch)):
                distance, chunk = accepted[source] if limit else 0, self.chunks[model][index]
                assert distance <= limit
                self.chunks[model][index] = moved(chunk, distance, batch.block_size)
        for index, row in enumerate(self.samples):
            if row.shift_source >= 0:
                position = row.position + accepted[row.shift_source]
                self.samples[index] = row._replace(position=position)

    def blocks(self):
        for chunks in self.chunks.values():
            for chunk in chunks:
                for pool, (_, blocks) in chunk.pages.items():
                    yield from ((pool, block) for block in blocks)
                if use := chunk.states:
                    blocks = use.source, *use.writes.values()
                    yield from ((use.pool, block) for block in blocks if block is not None)
        yield from ((pool, source) for pool, source, _ in self.copies)


def copies_of(batch):
    return [(pool, *pair) for pool, own in batch.copies.items() for pair in own.T.tolist()]


def shifts_of(batch):
    return zip(*batch.shifts, strict=True) if batch and batch.shifts else ()


def moved(chunk, distance, block_size):
    """With only the blocks that it then reads."""
    start, end, pages = chunk.start + int(distance), chunk.end + int(distance), {}
    for pool, (first, blocks) in chunk.pages.items():
        needed = pool.spec.first_needed_block(start, block_size)
        pages[pool] = needed, blocks[needed - first :]
    return chunk._replace(start=start, end=end, pages=pages)


def chunks_of(batch, tokens, state_pool=None):
    size, tokens, rows = batch.block_size, tokens.tolist(), batch.row_starts.tolist()
    chunks = []
    for index, (start, end) in enumerate(
        zip(batch.starts.tolist(), batch.ends.tolist(), strict=True)
    ):
        pages, reach = {}, end + (batch.shifts.limits.item(index) if batch.shifts else 0)
        for pool, (block_ids, offsets) in batch.pages.items():
            first, offset = pool.spec.first_needed_block(start, size), offsets.item(index)
            pages[pool] = first, block_ids[offset + first : offset - (-reach // size)].tolist()
        own = tokens[rows[index] : rows[index + 1]]
        states = state_pool and state_use(batch, index, state_pool)
        slot = batch.adapters.slots.item(index) if batch.adapters else NO_ADAPTER
        adapter = "" if slot == NO_ADAPTER else batch.adapters.loaded[slot]
        tree = batch.trees.get(index)
        chunks.append(Chunk(start, end, pages, tree, rows[index], own, states, adapter))
    return chunks


def state_use(batch, chunk, pool):
    source, destination, drafts = (column.item(chunk) for column in batch.states[:3])
    writes = dict(batch.states.inner.get(chunk, {}))
    if destination != NO_STATE:
        writes[batch.ends.item(chunk) - (len(batch.trees.get(chunk, ())) or drafts)] = destination
    return StateUse(pool, None if source == NO_STATE else source, writes)


def rows_of(batch):
    if not batch:
        return []
    params = batch.params
    columns = batch.slots, batch.chunks, batch.rows, batch.positions
    columns += params["features"], params["count_row"], batch.requests
    unseen = [[]] * len(batch) if batch.unseen is None else batch.unseen.tolist()
    sources = [-1] * len(batch) if batch.shift_sources is None else batch.shift_sources.tolist()
    return [
        Row(*row, features, count_row, request, known(features, request), own, source)
        for *row, features, count_row, request, own, source in zip(
            *(column.tolist() for column in columns), unseen, sources, strict=True
        )
    ]


def known(features, request):
    return list(request.tokens) if features & READS_HISTORY else None


class Device:
    def __init__(self, world, memory, speculation):
        self._speculation = speculation
        self._world = world
        self._memory = memory
        self._slots = {}  # the state at each row of the last sample, and the token sampled there
        self._last = []  # the input and the token of each sampled row of the last step
        self.accepted = []  # for each of those rows, how many of the next were accepted drafts
        self._counts = {}  # by row: the prompt, and how often the output has each token

    def run(self, launch):
        step, chunks, own = launch.step, launch.chunks[TARGET], launch.chunks[DRAFT]
        self._memory.copy(launch.copies)
        if step.counts:
            self._update_counts(step.counts)
        inputs = self._resolve(step.tokens, step.pending)
        if step.draft:
            tokens = self._resolve(step.draft.tokens, step.draft.pending)
            own[:] = [c._replace(tokens=tokens[c.row : c.row + len(c.tokens)]) for c in own]
        if step.search:
            return StepResult(trees=self._search(launch, inputs))
        draft_roots = self._draft(launch, inputs)
        states = []
        for chunk in chunks:
            tokens = inputs[chunk.row : chunk.row + chunk.end - chunk.start]
            states += self._memory.compute(TARGET, chunk, tokens)
        for row, digest in draft_roots.items():
            assert states[row].digest == digest, "the draft has other tokens"
        result = StepResult(late_slots=launch.late_slots)
        sampled = self._sample(launch, inputs, states, result) if launch.samples else {}
        if launch.top_k:
            result.top_k = self._rank(launch.top_k, inputs, states)
        for index, request in step.logits_requests.items():
            result.logprobs[index] = self._read(chunks[index], request, states)
        if self._world.proposer == "eagle3":
            for mirror, index in zip(own, step.draft.target_chunks if own else (), strict=True):
                self._run_eagle(mirror, chunks[index], inputs, sampled, states)
        self._accept(step.drafts, [(inputs[row], token) for row, token in sampled.items()])
        for pool, moves in kv_moves(step, result).items():
            self._memory.move(pool, moves.T.tolist())
            self._world.seen[f"{pool.model} KV of a side branch"] += 1
        return result

    def _resolve(self, tokens, pending):
        tokens = tokens.tolist()
        for row, source, is_sample in zip(*pending, strict=True) if pending else ():
            tokens[row] = self._last[source + self.accepted[source]][int(is_sample)]
        return tokens

    def _accept(self, drafts, rows):
        self._last, self.accepted = rows, [0] * len(rows)
        for root, count in zip(drafts.roots, drafts.counts, strict=True) if drafts else ():
            matches = [b[0] == a[1] for a, b in pairwise(rows[root : root + count + 1])]
            self.accepted[root] = [*matches, False].index(False)

    def _update_counts(self, update):
        for rows, prompt in update.prompts:
            self._counts |= {row: (prompt, Counter()) for row in rows}
        for row, token in zip(update.rows.tolist(), update.tokens.tolist(), strict=True):
            self._counts[row][1][token] += 1
        for row, token in zip(*update.removed, strict=True) if update.removed else ():
            self._counts[row][1][token] -= 1

    def _draft(self, launch, inputs):
        """Fill in the device's drafts. Returns the draft model's state at each root."""
        drafts, proposer, roots = launch.step.drafts, self._world.proposer, {}
        own = dict(enumerate(launch.chunks[DRAFT])) if proposer == "model" else {}
        columns = (
            (drafts.roots, drafts.counts, drafts.previous_nodes, drafts.draft_chunks)
            if drafts
            else ()
        )
        for first, count, previous_node, own_chunk in zip(*columns, strict=True):
            self._world.seen[f"{proposer} drafts"] += 1
            root = launch.samples[first]
            self._world.seen[f"{proposer} tree"] += root.chunk in launch.step.batch.trees
            self._world.seen["drafts chosen by cost"] += self._speculation.is_adaptive
            if self._speculation.searches or proposer == "ngram":
                continue
            if root.shift_source >= 0:
                previous_node += (shift := self.accepted[root.shift_source])
                self._world.seen[f"{proposer} drafts after drafts accepted in flight"] += shift > 0
            if proposer == "model":
                roots[root.row], tokens = self._run_draft_model(own.pop(own_chunk), root, count)
            else:
                tokens = self._run_heads(root, inputs[root.row], previous_node, count)
            inputs[root.row + 1 : root.row + 1 + count] = tokens
        for chunk in own.values():
            self._memory.compute(DRAFT, chunk, chunk.tokens)
        return roots

    def _run_draft_model(self, chunk, root, count):
        assert chunk.start < root.position and chunk.end == root.position + count - 1, (
            "the draft's chunk does not fit its tokens"
        )
        assert chunk.end <= self._world.draft_context
        known = chunk._replace(end=root.position)
        state = self._memory.compute(DRAFT, known, chunk.tokens[: known.end - known.start])[-1]
        digest, drafts = state.digest, [self._guess(state, root)]
        for at in range(root.position, chunk.end):
            (state,) = self._memory.compute(
                DRAFT, chunk._replace(start=at, end=at + 1), drafts[-1:]
            )
            drafts.append(self._guess(state, root))
        return digest, drafts

    def _run_heads(self, root, last_token, previous_node, count):
        states = [self._recall(root, last_token, previous_node)]
        for _ in range(count):
            states.append(states[-1].then(self._guess(states[-1], root)))
        return [state.token for state in states[1:]]

    def _recall(self, root, last_token, previous_node):
        state, token = self._slots[root.slot][previous_node]
        assert (len(state.line) + 1, token) == (root.position, last_token), "a stale slot"
        return state.then(token)

    def _search(self, launch, inputs):
        search, rows = TreeSearch(launch.step), launch.search_roots
        roots, states = launch.step.search.roots, []
        for root, previous_node, index in zip(
            rows, roots.previous_nodes, roots.chunks, strict=True
        ):
            if self._world.proposer == "model":
                chunk = launch.chunks[DRAFT][index]._replace(end=root.position)
                known = chunk.tokens[: chunk.end - chunk.start]
                states.append(self._memory.compute(DRAFT, chunk, known)[-1])
            else:
                states.append(self._recall(root, inputs[root.row], previous_node))
        frontier, branches = range(len(rows)), range(self._speculation.branches)
        while True:
            assert len(states) <= self._speculation.most_search_states
            tokens, confidences = [], []
            for row, number in zip(rows, frontier, strict=True):
                self._check_history(row._replace(row=number), [s.token for s in states], states)
                tokens.append([self._guess(states[number], row) for _ in branches])
                confidences.append([self._world.rng.random() for _ in branches])
            if not (own := search.advance(tokens, confidences)):
                return search.trees
            parents = [states[number] for number in own.parent_states]
            nodes = [p.then(token) for p, token in zip(parents, own.tokens.tolist(), strict=True)]
            if own.batch:
                self._compute_nodes(own.batch, nodes)
            states += [nodes[row] for row in own.frontier]
            frontier, rows = own.states.tolist(), rows_of(own.samples)

    def _compute_nodes(self, batch, nodes):
        """A pass of a search, whose rows must come to these prefixes."""
        texts = [node.tokens() for node in nodes]
        if self._world.proposer == "eagle3":
            texts = [list(pairwise(text)) for text in texts]
        for chunk in chunks_of(batch, np.zeros(batch.num_rows)):
            own = texts[chunk.row : chunk.row + chunk.end - chunk.start]
            states = self._memory.compute(DRAFT, chunk, [text[-1] for text in own])
            assert [state.tokens() for state in states] == own, "a node saw other tokens"

    def _run_eagle(self, mirror, chunk, inputs, sampled, states):
        assert (mirror.start, mirror.end) == (chunk.start, chunk.end), "the head is out of step"
        rows = enumerate(mirror.tokens, chunk.row)
        pairs = [(inputs[row], sampled.get(row, following)) for row, following in rows]
        first = self._memory.compute(DRAFT, mirror, pairs)[0]
        known = [*states[chunk.row].tokens(), pairs[0][1]]
        assert first.tokens() == list(pairwise(known)), "stale draft KV"

    def _guess(self, state, root):
        if self._world.rng.random() < self._world.draft_accuracy:
            return state.next_token(root.request.params.seed, root.request.choice)
        return self._world.rng.randrange(VOCAB_SIZE)

    def _sample(self, launch, inputs, states, result):
        """Returns the token sampled at each row."""
        sampled, by_slot = {}, {}
        for row in launch.samples:
            state = self._check_history(row, inputs, states)
            token = state.next_token(row.request.params.seed, row.request.choice)
            if row.slot in launch.late_slots:  # with no mask, it samples other tokens
                token = (token + 1) % VOCAB_SIZE
            sampled[row.row] = token
            by_slot.setdefault(row.slot, []).append((state, token))
        self._slots |= by_slot
        result.samples = SampleResult(np.array(list(sampled.values()))[:, None])
        if launch.step.drafts:
            result.sampled_inputs = np.array([inputs[row] for row in sampled])
        return sampled

    def _check_history(self, row, inputs, states):
        """Returns the row's state, once it is clear that the sampler would see the same tokens."""
        state = states[row.row]
        assert row.position == len(state.line)
        unseen = [inputs[index] for index in row.unseen if index >= 0]
        if (source := row.shift_source) >= 0:
            unseen[:0] = [token for _, token in self._last[source : source + self.accepted[source]]]
        if row.features & (BAD_WORDS | GRAMMAR):
            assert row.known + unseen == state.tokens(), "the sampler has another history"
        if row.features & PENALTIES:
            (prompt, counts), tokens = self._counts[row.count_row], state.tokens()
            is_right = (
                prompt == tokens[: row.request.prompt_tokens]
                and min(counts.values(), default=0) >= 0
            )
            is_right &= counts + Counter(unseen) == Counter(tokens[len(prompt) :])
            assert is_right, "the penalties have the counts of other tokens"
        return state

    def _rank(self, rows, inputs, states):
        count = max(row.request.candidates for row in rows)
        ranked, scores = [], []
        for row in rows:
            state = self._check_history(row, inputs, states)
            ranked.append(sorted(range(VOCAB_SIZE), key=state.logprob, reverse=True)[:count])
            scores.append(list(map(state.logprob, ranked[-1])))
        return SampleResult(np.array(ranked), scores=np.array(scores))

    def _read(self, chunk, request, states):
        own = states[chunk.row : chunk.row + chunk.end - chunk.start]
        if isinstance(request, LabelLogprobs):
            self._world.seen["packed items"] += len(request.rows) > 1
            return [Sample(0, None, own[row].labelled(request.labels)) for row in request.rows]
        return echoed(own[-len(request.tokens) :], request.tokens)
