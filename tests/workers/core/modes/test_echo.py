"""A prompt's logprobs are complete and those of `transformers`, whatever the cache holds."""

import pytest

from tests.support.echoes import check_echoes, echo
from tests.support.models import prompt_of

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("model", "depth"), [("neo-24", 1), ("llama3", 2)])
def test_cold_and_cached_and_beside_a_stream(make_rig, monkeypatch, model, depth):
    monkeypatch.setattr("workers.runner.logits.MAX_LOGITS_AT_ONCE", 2000)
    rig = make_rig(model, depth=depth, prefill=None)
    stream = rig.submit(prompt_of(20), 40)
    for _ in range(2):
        check_echoes(
            rig, *(echo(rig, prompt_of(length), length % 4) for length in (2, 16, 17, 33, 99))
        )
    rig.assert_same(stream)
    assert rig.same(prompt_of(99), 2).cached_tokens == 96
    rig.assert_clean()


def test_it_goes_on_from_its_next_token_when_its_worker_dies(make_rig):
    rig = make_rig()
    run = echo(rig, prompt_of(400))
    rig.until(lambda: run.samples[0])
    rig.kill(rig.p)
    check_echoes(rig, run)
    assert rig.d.status.prefilled_tokens == 399
