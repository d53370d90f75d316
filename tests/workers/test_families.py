"""Every family gives the results of `transformers`, with prompts past its windows."""

import pytest

from tests.support.models import FAMILIES, prompt_of


@pytest.mark.parametrize("model", FAMILIES)
def test_through_the_split(make_rig, model):
    rig = make_rig(model)
    runs = [rig.submit(prompt_of(length), 12) for length in (17, 70, 150)]
    rig.assert_same(*runs)
    assert rig.d.status.kv_bytes_received > 0
