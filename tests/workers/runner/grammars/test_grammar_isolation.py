"""Whatever one call's grammar does, it fails alone, and the others go on."""

import json
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
from llguidance import LLMatcher, LLParserLimits
from llguidance.gbnf_to_lark import any_to_lark

from tests.support.models import EOS, VOCAB_SIZE, prompt_of
from tests.support.rig import Rig
from workers.protocol.messages import Generate, KeepGrammar
from workers.runner.grammars import budget
from workers.runner.grammars.matchers import GrammarError, Matchers
from workers.runner.grammars.messages import Compile, Query
from workers.runner.grammars.vocabulary import load_vocabulary

LETTERS = "start: /[a-z]{400}/"
AMBIGUOUS = any_to_lark("root ::= s\ns ::= s s s | s s | [a-z]")
SERVER_WITH_A_SMALL_BUDGET = """
import runpy, workers.runner.grammars.budget as budget
budget.RESERVE_S, budget.STEP_S, budget.MASK_S = 0.3, 0.005, 0
runpy.run_module("workers.runner.grammars.server", run_name="__main__")
"""


@pytest.fixture(scope="module")
def rig(tiny):
    rig = Rig(tiny("neo-24"), prefill=None, kv_cache_tokens=8192, max_batch_tokens=128)
    rig.d._grammars._server._command[2:4] = "-c", SERVER_WITH_A_SMALL_BUDGET
    yield rig
    rig.assert_clean()
    rig.close()


def submit(rig, lark, max_tokens=8, prompt=(1, 2, 3), **options):
    grammar = json.dumps({"grammars": [{"lark_grammar": lark}]})
    return rig.submit([*prompt], max_tokens, grammar=grammar, **options)


def processes(rig):
    running = rig.d._grammars._server._running
    return psutil.Process(running[0].pid).children() if running else []


def test_an_ambiguous_grammar_runs_out_of_budget_while_others_stream(rig):
    run = submit(rig, AMBIGUOUS, 400, n=8, sampling={"logit_bias": {EOS: -100}})
    rig.until(lambda: len(run.tokens()) > 20)
    rig.same(prompt_of(20), 20)
    rig.finish(submit(rig, LETTERS))
    rig.until(lambda: run.done)
    assert "its masks are over their budget" in run.failure
    rig.until(lambda: not processes(rig))


def test_no_step_waits_for_a_frozen_grammar_and_its_death_fails_only_its_call(rig):
    run = submit(rig, LETTERS, 400)
    rig.until(lambda: len(run.tokens()) > 2 and len(processes(rig)) == 1)
    (process,) = processes(rig)
    process.suspend()
    rig.same(prompt_of(20), 20)
    rig.finish(submit(rig, LETTERS))
    assert not run.done
    process.kill()
    rig.until(lambda: run.done)
    assert "its process has died" in run.failure


def test_a_prompt_does_not_wait_for_one_that_waits_for_its_grammar(rig):
    first = submit(rig, LETTERS, 400, grammar_id="frozen")
    rig.until(first.tokens)
    rig.until(lambda: len(processes(rig)) == 1)
    (process,) = processes(rig)
    process.suspend()
    second = submit(rig, LETTERS, 400, prompt_of(32), grammar_id="frozen")
    rig.same([*prompt_of(32), 1, 2])
    process.kill()
    rig.until(lambda: first.done and second.done)


def test_the_prompts_of_a_call_share_one_copy_and_one_process_which_ends_with_them(rig):
    runs = [submit(rig, LETTERS, 400, [token], grammar_id="many") for token in range(12)]
    sent = [message for _, message in rig.dispatcher.outbox.messages]
    assert sum(isinstance(message, KeepGrammar) for message in sent) == 1
    assert not any(m.request.grammar for m in sent if isinstance(m, Generate))
    rig.until(lambda: all(run.tokens() for run in runs))
    assert len(processes(rig)) == 1
    for run in runs:
        rig.dispatcher.abort(run.request.id)
    rig.until(lambda: not (processes(rig) or rig.d.core._grammars))


def test_a_dead_fork_server_is_replaced(rig):
    rig.finish(submit(rig, LETTERS))
    server, _ = rig.d._grammars._server._running
    server.kill()
    server.wait()
    rig.finish(submit(rig, LETTERS))


@pytest.fixture(scope="module")
def vocabulary(tiny):
    return load_vocabulary(Path(tiny("neo-24")), VOCAB_SIZE, [EOS])


def test_a_lexer_that_other_sequences_have_used_up_is_replaced(vocabulary, monkeypatch):
    compiles = []

    def compile_small(*arguments, **options):
        compiles.append(arguments)
        limits = LLParserLimits(max_lexer_states=100, precompute_large_lexemes=False)
        return LLMatcher(*arguments, **options, limits=limits)

    monkeypatch.setattr("workers.runner.grammars.matchers.LLMatcher", compile_small)
    grammar = "start: /a{0,40}x|b{0,40}y|c{0,40}z/"
    matchers = Matchers(vocabulary, Compile(grammar, b"", ()))
    for sequence, (letter, last) in enumerate([b"ax", b"by", b"cz"]):
        mask = matchers.mask(Query(sequence, [letter] * 39, []))
        assert int.from_bytes(mask, "little") == 1 << letter | 1 << last
    assert len(compiles) > 1


def test_only_an_accepted_token_can_fail_a_grammar(vocabulary):
    bad_words = (tuple(b"ab"),)
    matchers = Matchers(vocabulary, Compile('start: "ab" | "cd"', b"", bad_words))
    assert matchers.mask(Query(0, [], [*b"a"])) is None
    assert matchers.mask(Query(0, [*b"c"], []))
    with pytest.raises(GrammarError, match="bad_words"):
        matchers.mask(Query(1, [*b"a"], []))


def test_the_budget_counts_only_cpu_time_and_interrupts_work(monkeypatch):
    for name, seconds in {"RESERVE_S": 0.05, "STEP_S": 0.01, "CHECK_EVERY_S": 0.01}.items():
        monkeypatch.setattr(budget, name, seconds)
    monkeypatch.setattr(budget, "KILL_AFTER_S", 1000)
    reasons = []

    def work(own):
        with own.masking(1, 0):
            time.sleep(0.2)
        reasons.append("slept")
        with own.masking(1, 0):
            while len(reasons) < 2:
                pass

    with tempfile.TemporaryFile() as slow_lane:
        thread = threading.Thread(target=partial(work, budget.Budget(slow_lane, reasons.append)))
        thread.start()
        while thread.is_alive():
            thread.join(0.01)
    assert reasons[:2] == ["slept", budget.MASKS_EXCEEDED]
