"""What the runner and the proposers do with a step, on the stand-in model."""

from itertools import pairwise

from tests.sim.model import VOCAB_SIZE, echoed
from workers.core.drafts.speculative import Proposal
from workers.core.scheduler.step import (
    Candidate,
    LabelLogprobs,
    PromptLogprobs,
    SampleRequest,
    SampleResult,
    TopKRequest,
)
from workers.core.scheduler.tree import Tree
from workers.protocol.capacity import DRAFT, TARGET
from workers.protocol.requests import Sample


class Device:
    def __init__(self, world, memory):
        self._world = world
        self._memory = memory
        self._slots = {}  # the state at each row of the last draw, and the token drawn there

    def run(self, step):
        chunks, own = step.get(TARGET, []), step.get(DRAFT, [])
        for chunk in chunks + own:
            self._memory.copy(chunk.copies)
        is_eagle = self._world.proposer == "eagle3"
        drafted = {c.serves: self._run_draft_model(c) for c in own if not is_eagle}
        mirrors = {chunk.serves: chunk for chunk in own if is_eagle}
        results = [self._run_target(c, drafted.get(c), mirrors.pop(c, None)) for c in chunks]
        assert not mirrors
        return [result for chunk, result in zip(chunks, results, strict=True) if chunk.reading]

    def _run_target(self, chunk, drafted, mirror):
        tokens, draw = chunk.tokens, chunk.reading
        if not tokens:
            ((_, carried),) = self._slots[draw.slot]
            tokens = [carried]
        elif len(tokens) < chunk.end - chunk.start:
            tokens = tokens + (drafted[1] if drafted else self._run_heads(chunk))
        states = self._memory.compute(TARGET, chunk, tokens)
        result = self._read(chunk, states, tokens)
        if drafted:
            assert drafted[0] == states[-1 - chunk.drafts].digest, "the draft has other tokens"
        if mirror:
            drawn = (
                [sample.token for sample in result.samples]
                if isinstance(draw, SampleRequest)
                else []
            )
            pairs = list(zip(tokens, mirror.tokens + drawn, strict=True))
            assert mirror.start == chunk.start, "the head is out of step"
            first = self._memory.compute(DRAFT, mirror, pairs)[0]
            known = [*states[0].tokens(), pairs[0][1]]
            assert first.tokens() == list(pairwise(known)), "stale draft KV"
        return result

    def _run_draft_model(self, chunk):
        draw, size = chunk.serves and chunk.serves.reading, self._memory.size
        position = chunk.start + len(chunk.tokens)
        assert chunk.tokens and chunk.end == position + (len(draw.drafts) - 1 if draw else 0), (
            "the draft's chunk does not fit its tokens"
        )
        root = self._memory.compute(DRAFT, chunk.part(chunk.start, position, size), chunk.tokens)[
            -1
        ]
        if not draw:
            return None
        assert chunk.end <= self._world.draft_context
        drafts = [self._guess(root, draw)]
        for at in range(position, chunk.end):
            (state,) = self._memory.compute(DRAFT, chunk.part(at, at + 1, size), drafts[-1:])
            drafts.append(self._guess(state, draw))
        return root.digest, drafts

    def _run_heads(self, chunk):
        draw = chunk.reading
        state, token = self._slots[draw.slot][draw.previous_row]
        root = state.then(token)
        assert (len(root.line), token) == (draw.position, chunk.tokens[-1]), "a stale slot"
        states = [root]
        for parent in draw.drafts.parents:
            states.append(states[parent + 1].then(self._guess(states[parent + 1], draw)))
        return [state.token for state in states[1:]]

    def _guess(self, state, draw):
        if self._world.rng.random() < self._world.draft_accuracy:
            return state.next_token(draw.params.seed, draw.choice)
        return self._world.rng.randrange(VOCAB_SIZE)

    def _read(self, chunk, states, tokens):
        match chunk.reading:
            case SampleRequest() as draw:
                return self._draw(draw, states[-1 - chunk.drafts :], tokens, bool(chunk.tokens))
            case TopKRequest(_, count):
                ranked = sorted(range(VOCAB_SIZE), key=states[-1].logprob, reverse=True)
                return [Candidate(states[-1].logprob(t), Sample(t)) for t in ranked[:count]]
            case PromptLogprobs(following):
                return echoed(states[-len(following) :], following)
            case LabelLogprobs(rows, labels):
                self._world.seen["packed items"] += len(rows) > 1
                return [Sample(0, None, states[row].labelled(labels)) for row in rows]
        return None

    def _draw(self, draw, states, tokens, host_knows_all):
        assert draw.position == len(states[0].line)
        if draw.params.has_penalties or draw.params.bad_words:
            assert draw.history == states[0].tokens()[: None if host_knows_all else -1]
        drawn = [state.next_token(draw.params.seed, draw.choice) for state in states]
        if draw.is_void:  # with no mask, it draws other tokens
            drawn = [(token + 1) % VOCAB_SIZE for token in drawn]
        self._slots[draw.slot] = list(zip(states, drawn, strict=True))
        if draw.drafts:
            self._world.seen[f"{self._world.proposer} drafts"] += 1
        return SampleResult(list(map(Sample, drawn)), tokens[len(tokens) - len(draw.drafts) :])


def draft_trees(draft_scheduler, rng):
    """Has a drafter of heads ask for trees, and for explicit paths, as other proposers would."""

    def propose(plan, sequence, depth, nodes):
        tree = Tree(tuple(rng.randrange(-1, node) for node in range(min(nodes, 6))))
        if rng.random() < 0.5:
            tree = Tree.of_paths([depth] * min(3, nodes // depth))
        return Proposal(tree, [])

    draft_scheduler.propose = propose
