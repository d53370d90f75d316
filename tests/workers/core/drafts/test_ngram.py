"""How much a step indexes for n-gram drafts, and for which sequences."""

import numpy as np
import pytest

from tests.support.scripted_worker import A, Worker
from tests.support.spies import spy_on
from workers.core.drafts import ngram_index
from workers.core.drafts.ngram import PIECES_PER_STEP
from workers.core.drafts.ngram_index import NgramIndex
from workers.core.scheduler.step import SampleResult, StepResult
from workers.protocol.capacity import SpeculativeConfig
from workers.protocol.messages import Abort

PIECE = 16
SEQUENCES = 8  # the most that leave a step room for drafts


class Indexing:
    """A worker whose sequences sample their positions, and so copy a prompt that counts so too."""

    def __init__(self, spy, is_adaptive=False):
        rows = 2 * SEQUENCES
        config = SpeculativeConfig("ngram", 1, 1, rows, 9999, 99, is_adaptive=is_adaptive)
        self.worker, self._spy = Worker(speculation=config), spy
        self.drafted = False

    def step(self):
        """The first token of the sequence of each piece that the step indexed."""
        self._spy.reset_mock()
        self.drafted = self.worker.step(counting).drafts is not None
        return [call.args[1][0] for call in self._spy.call_args_list]


def counting(step):
    if not step.samples:
        return StepResult()
    return StepResult(SampleResult(step.samples.positions[:, None]), step.tokens[step.samples.rows])


def prompt_of(name, pieces):
    return (name + np.arange(pieces * PIECE + 1)).tolist()


@pytest.fixture
def spy(monkeypatch):
    monkeypatch.setattr(ngram_index, "PIECE_TOKENS", PIECE)
    with spy_on(NgramIndex, "add_piece") as spy:
        yield spy


@pytest.mark.parametrize("is_adaptive", [False, True])
def test_long_prompts_take_turns_at_a_steps_budget_until_all_are_indexed(spy, is_adaptive):
    run, names = Indexing(spy, is_adaptive), range(1000, 7000, 1000)
    for name in names:
        run.worker.submit(str(name), prompt_of(name, 8))
    steps = [run.step() for _ in range(2 * PIECE - 1)]  # in which each output adds a piece
    served = [name for own in steps for name in own]
    assert max(map(len, steps)) == PIECES_PER_STEP
    assert sorted(served) == sorted([*names] * 9)
    assert set(served[: 3 * len(names)]) == set(names)


def test_a_batch_that_shrinks_enough_to_draft_catches_up_within_the_budget(spy):
    run = Indexing(spy)
    for name in range(SEQUENCES + 1):
        run.worker.submit(str(name), [1000 + name], 999)
    assert sum(len(run.step()) for _ in range(5 * PIECE)) == 0
    run.worker.core.on_message(A, Abort("0"))
    pieces = [len(run.step()) for _ in range(12)]
    assert pieces == [PIECES_PER_STEP] * (5 * SEQUENCES // PIECES_PER_STEP) + [0, 0]


def test_a_prompt_within_the_budget_drafts_at_its_first_match(spy):
    run, length = Indexing(spy), PIECES_PER_STEP * PIECE + 4
    prompt = [*range(length - 2, length + 2), *range(1000, 1000 + length - 6)]
    run.worker.submit("r", [*prompt, length - 2, length - 1])
    run.step()
    assert len(run.step()) == PIECES_PER_STEP and run.drafted


def test_choices_index_their_prompt_once(spy):
    run = Indexing(spy)
    run.worker.submit("r", prompt_of(1000, 6), n=4)
    assert sum(len(run.step()) for _ in range(8)) == 6


def test_a_sequence_that_ends_while_it_is_behind_leaves_its_turns_to_the_next(spy):
    run = Indexing(spy)
    run.worker.submit("ends", prompt_of(1000, 20))
    assert run.step() + run.step() == [1000] * PIECES_PER_STEP
    run.worker.core.on_message(A, Abort("ends"))
    run.worker.submit("next", prompt_of(2000, 2))
    assert run.step() + run.step() + run.step() == [2000] * 2
