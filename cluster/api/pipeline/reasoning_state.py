"""Where a chat's prompt leaves the model, in relation to its reasoning."""

from enum import Enum, auto

from cluster.api.openai.messages import Conversation
from cluster.api.parsers.syntax import Thinking
from cluster.api.tokenization.tokenizer import Tokenizer

TAIL_TOKENS = 16  # of a prompt, which show whether the template has opened the reasoning


class Thought(Enum):
    AHEAD = auto()  # the model may open one
    OPENED = auto()  # the prompt ends with the opening marker
    MIDWAY = auto()  # the prompt ends inside its text
    OVER = auto()  # the answer comes next


def thought_after(
    body: Conversation, prompt: list[int], thinking: Thinking, tokenizer: Tokenizer
) -> Thought:
    """Only the template and the assistant's own message can open a thought."""
    final = body.messages[-1]
    ends_the_prompt = body.continue_final_message or not body.add_generation_prompt
    if ends_the_prompt and final.role != "assistant":
        return Thought.AHEAD
    if body.continue_final_message and (text := final.for_template()["content"].strip()):
        if not text.startswith(thinking.opening) or thinking.closing in text:
            return Thought.OVER
        return Thought.OPENED if text == thinking.opening else Thought.MIDWAY
    tail = tokenizer.decode(prompt[-TAIL_TOKENS:], skip_special_tokens=False).rstrip()
    if tail.endswith(thinking.opening):
        return Thought.OPENED
    return Thought.OVER if tail.endswith(thinking.closing) else Thought.AHEAD
