import pytest

from tests.support.models import prompt_of


@pytest.mark.parametrize("split", [False, True])
def test_a_lower_number_overtakes_the_queue(make_rig, split):
    rig = make_rig(kv_cache_tokens=4096)
    usual = [rig.submit(prompt_of(200, seed), 1, split) for seed in range(6)]
    urgent = rig.submit(prompt_of(200, "urgent"), 1, split, priority=-1)
    rig.finish(urgent)
    assert not usual[-1].done
    rig.assert_same(urgent, *usual)
