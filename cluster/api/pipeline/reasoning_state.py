"""Where a chat's prompt leaves the model, in relation to its reasoning."""

from enum import Enum, auto

from cluster.api.openai.messages import ConversationBody
from cluster.api.parsers.syntax import ReasoningMarkers
from cluster.api.tokenization.tokenizer import Tokenizer

TAIL_TOKENS = 16  # of a prompt, which show whether the template has opened the reasoning


class ReasoningState(Enum):
    NOT_STARTED = auto()  # the model may open one
    OPENED = auto()  # the prompt ends with the opening marker
    IN_PROGRESS = auto()  # the prompt ends inside its text
    ENDED = auto()  # the answer comes next


def reasoning_state_after(
    body: ConversationBody, prompt: list[int], thinking: ReasoningMarkers, tokenizer: Tokenizer
) -> ReasoningState:
    """Only the template and the assistant's own message can open a thought."""
    final = body.messages[-1]
    ends_the_prompt = body.continue_final_message or not body.add_generation_prompt
    if ends_the_prompt and final.role != "assistant":
        return ReasoningState.NOT_STARTED
    if body.continue_final_message and (text := final.for_template()["content"].strip()):
        if not text.startswith(thinking.opening) or thinking.closing in text:
            return ReasoningState.ENDED
        return ReasoningState.OPENED if text == thinking.opening else ReasoningState.IN_PROGRESS
    tail = tokenizer.decode(prompt[-TAIL_TOKENS:], skip_special_tokens=False).rstrip()
    if tail.endswith(thinking.opening):
        return ReasoningState.OPENED
    return ReasoningState.ENDED if tail.endswith(thinking.closing) else ReasoningState.NOT_STARTED
