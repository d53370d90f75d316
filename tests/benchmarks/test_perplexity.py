import math
from contextlib import closing

import pytest

from benchmarks.perplexity import table, window_losses
from tests.support.api import LocalServer
from tests.support.reference import reference_logprobs

TEXT = "The light of the sun consists of rays that are differently refrangible, and so on."


def test_each_window_has_the_loss_that_transformers_gives_it(tiny):
    with closing(LocalServer(tiny("llama"))) as server:
        losses = window_losses(server.url, TEXT, windows=2, length=40)
        with pytest.raises(SystemExit, match="the text has 82 tokens, and the windows need 120"):
            window_losses(server.url, TEXT, windows=3, length=40)
    for loss, window in zip(losses, (TEXT[:40], TEXT[40:80]), strict=True):
        first, *rest = window.encode()
        logprobs = reference_logprobs(tiny("llama"), [first], rest)[range(39), rest]
        assert loss == pytest.approx(-logprobs.mean().item(), abs=1e-4)


def test_the_change_is_of_the_whole_text_and_its_error_is_of_paired_windows():
    plain = [math.log(5), math.log(20)]
    row = table(plain, [plain[0] + 0.01, plain[1] + 0.03]).splitlines()[-1]
    assert row == "| 10.000 | 10.202 | +2.02% | 1.00% |"
