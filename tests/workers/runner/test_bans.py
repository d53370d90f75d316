"""`allowed_tokens` and `bad_words` hold in every way of decoding."""

import pytest

from tests.support.bans import assert_greedy_under_bans, check_bans, free_after, submit_with_bans
from workers.protocol.requests import BeamRequest


@pytest.mark.parametrize("draft", [None, "self", "eagle3"])
def test_with_two_steps_in_flight_and_drafts(make_rig, draft_of, draft):
    rig = make_rig(depth=2, prefill=None, draft_model=draft_of.get(draft))
    check_bans(rig)
    assert bool(rig.d.status.draft_tokens) == bool(draft)


def test_in_beams_and_across_the_loss_of_a_worker(make_rig):
    rig = make_rig()
    run, beams = submit_with_bans(rig, 0), submit_with_bans(rig, 1, kind=BeamRequest, n=2)
    rig.until(lambda: len(run.tokens()) > 8)
    rig.kill(rig.d)
    assert_greedy_under_bans(rig, run)
    rig.finish(beams)
    for tokens in map(beams.tokens, range(2)):
        assert all(token in free_after(tokens[:place]) for place, token in enumerate(tokens))
