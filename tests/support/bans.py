"""Generation under `allowed_tokens` and `bad_words`, against the logprobs of `transformers`."""

from tests.support.models import VOCAB_SIZE, prompt_of
from tests.support.reference import TOLERANCE, reference_logprobs

ALLOWED = 10, 20, 30
BAD_WORDS = (10, 10), (20, 20, 20), (30, 30), (10, 20, 10), (30, 10, 30, 10), (20, 30, 20)
BANS = {
    "allowed_tokens": sum(1 << token for token in ALLOWED).to_bytes(-(-VOCAB_SIZE // 8), "little"),
    "bad_words": BAD_WORDS,
}


def free_after(output):
    begun = (word for word in BAD_WORDS if tuple(output[1 - len(word) :]) == word[:-1])
    return sorted(set(ALLOWED) - {word[-1] for word in begun})


def submit_with_bans(rig, seed, **options):
    """Its prompt ends in the start of a bad word, which does not count."""
    return rig.submit([*prompt_of(20, seed), 10], 24, sampling=BANS, **options)


def assert_greedy_under_bans(rig, *runs):
    rig.assert_same(*runs)
    for run in runs:
        for tokens in map(run.tokens, range(run.request.n)):
            for place, row in enumerate(
                reference_logprobs(rig.model, run.request.prompt.tokens, tokens)
            ):
                free = free_after(tokens[:place])
                assert tokens[place] in free and row[tokens[place]] >= row[free].max() - TOLERANCE


def check_bans(rig):
    plain = rig.submit(prompt_of(20), 24)
    assert_greedy_under_bans(rig, submit_with_bans(rig, 0), submit_with_bans(rig, 1, n=2))
    rig.assert_same(plain)
