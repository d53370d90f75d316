"""Token ids for a trace, which records only lengths and which prefixes are equal."""

from collections import defaultdict
from itertools import count

from cluster.cli.common.trace import ID_TOKENS, TraceRow
from kvtransfer.prompt import Prompt

ANSWER_TOKEN = 0  # no prompt has it, so no prompt hits an answer's blocks


class PromptBuilder:
    """Builds prompts that share a prefix exactly as far as their rows' ids are equal."""

    def __init__(self) -> None:
        self._unused_tokens = count(ANSWER_TOKEN + 1)
        self._token_of_id: dict[int, int] = defaultdict(self._unused_tokens.__next__)

    def build(self, row: TraceRow) -> Prompt:
        tokens: list[int] = []
        for id in row.ids:
            tokens += [self._token_of_id[id]] * ID_TOKENS
        del tokens[row.prompt_tokens :]
        tokens += [next(self._unused_tokens)] * (row.prompt_tokens - len(tokens))
        return Prompt(tokens)
