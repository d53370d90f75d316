import pytest

from tests.sim import planted_bugs
from tests.sim.world import simulate


def cases(bugs, seeds, **options):
    return [
        pytest.param(owner, method, bug, symptom, seeds, options, id=f"{method}-{bug.__name__}")
        for owner, method, bug, symptom in bugs
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "method", "bug", "symptom", "seeds", "options"),
    [
        *cases(planted_bugs.ANYWHERE, 200),
        *cases(planted_bugs.OF_STATE, 50, with_state=True),
        *cases(planted_bugs.OF_ADAPTERS, 50, with_adapters=True),
        *cases(planted_bugs.OF_REUSE, 200, with_reuse=True),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, owner, method, bug, symptom, seeds, options):
    monkeypatch.setattr(owner, method, bug(getattr(owner, method)))
    with pytest.raises(AssertionError, match=symptom) as caught:
        for seed in range(seeds):
            simulate(seed, **options)
    assert f"--first {seed} " in caught.value.__notes__[0]
