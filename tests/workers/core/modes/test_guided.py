"""Under a grammar, nothing that happens to a request changes its tokens."""

from pathlib import Path

import pytest

from cluster.api.grammars.builders import as_text, lark
from kvtransfer.prompt import Prompt
from tests.support.api import wait_until
from tests.support.grammars import SCHEMA, assert_fits_schema
from tests.support.late_masks import make_masks_late
from tests.support.models import CONTEXT, EOS, VOCAB_SIZE, prompt_of
from tests.support.rig import Rig
from workers.core.scheduler.sequence import Sequence
from workers.protocol.messages import ModelLimits
from workers.protocol.requests import Request
from workers.runner.grammars.guides import Grammars, ProcessGuide
from workers.runner.grammars.matchers import Matchers
from workers.runner.grammars.messages import Compile, Query
from workers.runner.grammars.vocabulary import load_vocabulary

pytestmark = pytest.mark.slow

GRAMMAR = as_text(
    "schema", [{"json_schema": SCHEMA | {"x-guidance": {"whitespace_flexible": False}}}]
)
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
    prepare = ProcessGuide.prepare

    def prepare_and_wait(guide):
        while not prepare(guide):
            guide._grammars.send()
            guide._grammars.receive(1)
        return True

    monkeypatch.setattr(ProcessGuide, "prepare", prepare_and_wait)
    rig = make_rig(depth=2, blocks={None: 17})
    assert_calm(rig, [submit(rig, seed) for seed in SEEDS], calm)
    assert rig.d.status.preemptions


@pytest.mark.parametrize("draft", ["ngram", "itself"])
def test_drafts(make_rig, tiny, calm, draft):
    rig = make_rig(depth=2, draft_model=tiny("neo-24") if draft == "itself" else draft)
    assert_calm(rig, [submit(rig, seed) for seed in SEEDS], calm)
    # A drafter knows nothing of the grammar, so only chance would get those drafts accepted.
    grammar, bias = as_text("regex", lark("start: /a{40}b/")), {"logit_bias": {ord("a"): 100.0}}
    assert bytes(rig.same(prompt_of(40), 41, sampling=bias, grammar=grammar).tokens()) == (
        b"a" * 40 + b"b"
    )
    assert rig.d.status.draft_tokens > rig.d.status.accepted_draft_tokens > 10


def test_the_loss_of_the_decode_worker_halfway(make_rig, calm):
    rig = make_rig()
    runs = [submit(rig, seed) for seed in SEEDS]
    rig.until(lambda: len(runs[0].tokens()) > len(calm[0]) // 2)
    rig.kill(rig.d)
    assert_calm(rig, runs, calm)
    assert 0 < rig.p.status.generated_tokens < sum(map(len, calm))


@pytest.mark.parametrize("draft", [None, "ngram", "model", "eagle3", "medusa"])
def test_late_masks(make_rig, draft_of, calm, monkeypatch, draft):
    late_masks = make_masks_late(monkeypatch)
    rig = make_rig(depth=2, prefill=None, draft_model=draft_of.get(draft))
    assert_calm(rig, [submit(rig, seed) for seed in SEEDS], calm)
    assert late_masks
    rig.until(lambda: rig.blocks_in_use() == 0)


def test_a_warm_up_needs_no_vocabulary(tmp_path):
    grammars = Grammars(tmp_path, LIMITS)
    grammars.warm_up()
    (guide,) = grammars.new_guides(
        Request("r", Prompt([0]), 1, grammar=GRAMMAR), [Sequence(Prompt([0]), 9)]
    )
    wait_until(lambda: grammars.send() or grammars.receive(1) or guide.error)
    assert "has no tokenizer" in guide.error
    grammars.close()


def test_a_rejected_draft_leaves_no_mask_behind(tiny):
    grammar = as_text("grammar", lark('start: "a" M "b" | "x" M "c"\nM: /[0-9]+/'))
    vocabulary = load_vocabulary(Path(tiny("neo-24")), VOCAB_SIZE, [EOS])
    matchers = Matchers(vocabulary, Compile(grammar, b"", ()))

    def letters(unseen, new=b""):
        bits = int.from_bytes(matchers.mask(Query(0, list(new), list(unseen))), "little")
        return bytes(letter for letter in b"abcx" if bits >> letter & 1)

    assert (letters(b"a1"), letters(b"x1"), letters(b"b")) == (b"b", b"c", b"")
    assert letters(b"", new=b"x1") == b"c"
