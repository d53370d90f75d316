"""Drafting by cost, on a scripted device whose steps take known times."""

import random

import numpy as np
import pytest

from kvtransfer.cache_specs import attention_spec
from kvtransfer.layout import Layout, PoolId
from kvtransfer.messages import Address, Process
from kvtransfer.prompt import Prompt
from workers.core.drafts.ngram_index import SequenceNgrams
from workers.core.drafts.tree_search import TreeSearch
from workers.core.scheduler.step import SampleResult, StepResult
from workers.core.worker import Environment, WorkerCore
from workers.protocol.capacity import DRAFT, TARGET, Capacity, SpeculativeConfig
from workers.protocol.messages import Generate
from workers.protocol.requests import Request

RIGHT, WRONG = 5, 6  # the target always samples the first
FREE_ROWS = 16  # beyond which arithmetic limits a step


class Worker:
    """A pass of its drafter costs `share` of the target's. `is_right` decides each draft."""

    def __init__(self, is_right, share=0.3, proposer="model", searches=True, tokens=None, **limits):
        models = [TARGET] if proposer in (None, "ngram", "medusa") else [TARGET, DRAFT]
        pools = tuple(PoolId(model, attention_spec(None)) for model in models)
        most, options = tokens or 8, {"is_adaptive": not tokens, "searches": searches}
        config = proposer and SpeculativeConfig(
            proposer, most, most, FREE_ROWS, 9999, 99, **options
        )
        blocks, budgets = (
            dict.fromkeys(pools, limits.get("blocks", 4000)),
            dict.fromkeys(models, limits.get("budget", 512)),
        )
        capacity = Capacity(16, blocks, budgets, 64, speculation=config)
        env = Environment(b"", Process("host", 1), lambda _: False, lambda: 0.0)
        self.core = WorkerCore("d", Layout("float32", 16, pools, {}), capacity, env)
        self.is_right, self.share, self.rng = is_right, share, random.Random(0)
        self.stats, self.confidence = self.core.scheduler.drafts.stats, lambda is_right: 0.7

    def seconds_for(self, rounds, streams=1, prompt=100, output=100):
        seconds = 0
        for _ in range(rounds):
            for _ in range(streams):
                tokens = self.rng.choices(range(9999), k=prompt)
                request = Request(str(self.rng.random()), Prompt(tokens), output)
                self.core.on_message(Address("a", "", b""), Generate(request, {0: []}))
            while step := self.core.scheduler.schedule():
                result, own_s = self._run(step)
                self.core.on_step(result, own_s * self.rng.uniform(0.95, 1.05))
                self.core.take_outbox()
                seconds += own_s
        return seconds

    def _draft(self):
        return RIGHT if self.is_right(self.rng) else WRONG

    def _run(self, step):
        result, passes = StepResult(), [step.draft.batch.num_rows] if step.draft else []
        if step.search:
            search, rows = TreeSearch(step), len(step.search.roots.counts)
            scratch = step.search.roots.counts.sum() - rows
            passes = [passes[0] - scratch if passes else rows]
            while True:
                drafts = [self._draft() for _ in range(rows)]
                confidences = [[self.confidence(draft == RIGHT)] for draft in drafts]
                if not (own := search.advance([[draft] for draft in drafts], confidences)):
                    break
                passes.append(rows := len(own.states))
            result.trees = search.trees
        if step.samples:
            result.samples = SampleResult(np.full((len(step.samples), 1), RIGHT))
            result.sampled_inputs = step.tokens[step.samples.rows]
        if step.drafts and not self.core.scheduler.capacity.speculation.searches:
            result.sampled_inputs = np.array([self._draft() for _ in step.samples.rows])
            counts = step.drafts.counts
            passes = [np.count_nonzero(counts > depth) for depth in range(counts[0])]
        target_s = pass_s(step.batch.num_rows) if step.batch else 0
        return result, target_s + self.share * sum(map(pass_s, passes))


def pass_s(rows):
    return max(1 + rows / 100, rows / FREE_ROWS)


def with_chance(chance):
    return lambda rng: rng.random() < chance


def speedup(worker, *load, **options):
    return Worker(None, proposer=None).seconds_for(*load, **options) / worker.seconds_for(
        *load, **options
    )


@pytest.mark.parametrize(
    ("proposer", "searches", "share"),
    [("model", True, 0.4), ("model", False, 0.4), ("eagle3", True, 0.1), ("medusa", False, 0.05)],
)
def test_a_useless_drafter_costs_under_3_percent(proposer, searches, share):
    worker = Worker(with_chance(0), share, proposer, searches)
    worker.seconds_for(3)
    assert speedup(worker, 15) > 0.97


@pytest.mark.parametrize("searches", [True, False])
def test_a_full_batch_costs_under_3_percent_and_drafts_return_after_it(searches):
    worker = Worker(with_chance(0.7), searches=searches)
    worker.seconds_for(1, streams=24, output=60)
    assert speedup(worker, 3, streams=24, output=60) > 0.97
    assert speedup(worker, 3) > 1.2


@pytest.mark.parametrize(("chance", "share"), [(0.9, 0.55), (0.9, 0.1), (0.7, 0.3), (0.5, 0.1)])
def test_it_is_nearly_as_fast_as_the_best_fixed_length(chance, share):
    def seconds(tokens):
        worker = Worker(with_chance(chance), share, "medusa", searches=False, tokens=tokens)
        worker.seconds_for(2)
        return worker.seconds_for(10)

    assert seconds(None) < 1.07 * min(map(seconds, [1, 2, 3, 5, 8]))


def test_a_drafter_that_is_right_but_too_slow_is_not_used():
    worker = Worker(with_chance(0.8), share=1)
    worker.seconds_for(1)
    assert speedup(worker, 10) > 0.97


def test_a_few_early_misses_do_not_end_an_answers_drafts():
    misses = iter(range(20))  # all the drafts of its first five searches
    worker = Worker(lambda rng: next(misses, None) is None and rng.random() < 0.7)
    worker.seconds_for(1, output=48)
    assert worker.stats.accepted_tokens > 10


def test_drafts_return_when_a_useless_drafter_becomes_useful():
    worker = Worker(with_chance(0))
    worker.seconds_for(5)
    worker.is_right = with_chance(0.9)
    worker.seconds_for(15)
    assert speedup(worker, 5) > 1.5


def test_a_drafter_that_knows_when_it_is_wrong_is_stopped_there():
    sure, unsure = Worker(with_chance(0.7)), Worker(with_chance(0.7))
    sure.confidence = lambda is_right: 0.95 if is_right else 0.05
    assert sure.seconds_for(10) < 0.9 * unsure.seconds_for(10)
    assert sure.stats.accepted_tokens > 0.9 * sure.stats.draft_tokens


@pytest.mark.parametrize("searches", [True, False])
def test_a_long_prompt_with_a_short_answer_is_spared_the_drafters_prefill(searches):
    worker = Worker(with_chance(0.8), searches=searches)
    worker.seconds_for(2)
    assert speedup(worker, 3, prompt=2000, output=16) > 0.97


def test_a_queue_that_cannot_run_does_not_count_as_a_full_batch():
    def seconds(tokens):
        worker = Worker(with_chance(0.85), 0.1, "eagle3", tokens=tokens, blocks=30)
        return worker.seconds_for(1, streams=30)

    assert seconds(None) < 1.15 * seconds(3)


def test_no_draft_table_is_filled_for_a_batch_that_the_steps_budget_keeps_from_drafting():
    plain, worker = Worker(None, proposer=None, budget=32), Worker(with_chance(0), budget=32)
    assert plain.seconds_for(2, streams=12) > 0.97 * worker.seconds_for(2, streams=12)


def test_a_large_batch_looks_up_only_a_few_ngrams_in_a_step(monkeypatch):
    lookups = []
    monkeypatch.setattr(SequenceNgrams, "matches", lambda *_: lookups.append(1) and [])
    Worker(None, proposer="ngram", searches=False).seconds_for(1, streams=15, prompt=10)
    assert 3 * 90 < len(lookups) < 6 * 100


def test_a_set_number_of_drafts_is_honoured_however_they_fare():
    worker = Worker(with_chance(0), searches=False, tokens=3)
    worker.seconds_for(1)
    assert worker.stats.draft_tokens == 3 * 96 + 2 + 1
