"""Under a grammar, nothing that happens to a request changes its tokens."""

import shutil
from pathlib import Path

import pytest

from cluster.api.grammar import as_text, lark, of_schema
from tests.support.api import wait_until
from tests.support.grammars import SCHEMA, assert_fits_schema
from tests.support.models import CONTEXT, EOS, VOCAB_SIZE, prompt_of
from tests.support.rig import Rig
from workers.decoding.grammars import Grammars, MatcherGuide
from workers.protocol import ModelLimits
from workers.scheduling.sequence import Sequence

GRAMMAR = as_text("schema", of_schema(SCHEMA))
SEEDS = range(3)
LIMITS = ModelLimits(VOCAB_SIZE, CONTEXT, frozenset([EOS]))


def submit(rig, seed):
    options = {"grammar": GRAMMAR, "stop_tokens": frozenset([EOS])}
    return rig.submit(
        prompt_of(40, seed), 200, sampling={"temperature": 1, "seed": seed}, **options
    )


@pytest.fixture(scope="module")
def calm(tiny):
    rig = Rig(tiny("neo-24"), prefill=None)
    rig.finish(*(runs := [submit(rig, seed) for seed in SEEDS]))
    rig.close()
    for *text, last in (run.tokens() for run in runs):
        assert last == EOS
        assert_fits_schema(bytes(text))
    return [run.tokens() for run in runs]


def assert_calm(rig, runs, calm):
    rig.assert_same(*runs)
    assert [run.tokens() for run in runs] == calm


def test_two_steps_in_flight_and_preemption(make_rig, calm, monkeypatch):
    # A late grammar would let the requests run one after another, with room for each.
    monkeypatch.setattr(MatcherGuide, "is_ready", property(lambda own: bool(own._matcher.result())))
    rig = make_rig(depth=2, blocks={None: 17})
    assert_calm(rig, [submit(rig, seed) for seed in SEEDS], calm)
    assert rig.d.status.preemptions


@pytest.mark.parametrize("draft", ["ngram", "itself"])
def test_drafts(make_rig, tiny, calm, draft):
    rig = make_rig(depth=2, draft_model=tiny("neo-24") if draft == "itself" else draft)
    assert_calm(rig, [submit(rig, seed) for seed in SEEDS], calm)
    assert rig.d.status.draft_tokens > rig.d.status.accepted_draft_tokens > 0


def test_the_loss_of_the_decode_worker_halfway(make_rig, calm):
    rig = make_rig()
    runs = [submit(rig, seed) for seed in SEEDS]
    rig.until(lambda: len(runs[0].tokens()) > len(calm[0]) // 2)
    rig.kill(rig.d)
    assert_calm(rig, runs, calm)
    assert 0 < rig.p.status.generated_tokens < sum(map(len, calm))


def ready_guide(grammars, grammar, sequence):
    (guide,) = grammars.new_guides(grammar, [sequence])
    wait_until(lambda: guide.is_ready)
    return guide


def test_a_warm_up_needs_no_vocabulary_and_keeps_one_that_it_finds(tiny, tmp_path):
    grammars = Grammars(tmp_path, LIMITS, lambda: None)
    grammars.warm_up()
    assert "No such file" in ready_guide(grammars, GRAMMAR, Sequence([], 0, "", 9)).error
    copy = Path(shutil.copy(Path(tiny("neo-24"), "tokenizer.json"), tmp_path))
    grammars.warm_up()
    copy.unlink()
    mask = ready_guide(grammars, GRAMMAR, Sequence([], 0, "", 9)).mask_after([])
    assert int.from_bytes(mask, "little") == 1 << ord("{")
    grammars.close()


def test_a_rejected_draft_leaves_no_mask_behind(tiny):
    grammars, sequence = (
        Grammars(Path(tiny("neo-24")), LIMITS, lambda: None),
        Sequence([], 0, "", 9),
    )
    grammar = as_text("grammar", lark('start: "a" M "b" | "x" M "c"\nM: /[0-9]+/'))
    guide = ready_guide(grammars, grammar, sequence)

    def letters(unseen):
        bits = int.from_bytes(guide.mask_after(list(unseen)), "little")
        return bytes(letter for letter in b"abcx" if bits >> letter & 1)

    assert (letters(b"a1"), letters(b"x1"), letters(b"b")) == (b"b", b"c", b"")
    sequence.tokens += b"x1"
    assert (letters(b""), guide.error) == (b"c", "")
    grammars.close()
