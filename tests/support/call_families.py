"""Each family's calls and reasoning, from its chat template to the message that a client gets.

With `BATON_TEMPLATES` set to llama.cpp's `models/templates`, the published templates run too.
"""

import asyncio
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

import pytest
from llguidance import LLTokenizer

from cluster.api.grammars.json_schema.checks import first_violation
from cluster.api.openai.chat import ChatBody
from cluster.api.pipeline.constraints import constraints_of
from cluster.api.pipeline.output_processor import OutputProcessor
from tests.support.call_templates import FAMILIES, WITHOUT_REASONING
from tests.support.chat_tokenizers import chat_tokenizer, chat_tokens
from tests.support.schemas import accepts, matcher_of
from tests.support.scripted_api import served_model
from workers.models.loading.end_tokens import end_tokens
from workers.protocol.requests import Sample

PUBLISHED = os.environ.get("BATON_TEMPLATES")
TEMPLATES = [(name, None) for name in FAMILIES]
if PUBLISHED:
    TEMPLATES += [(name, one) for name, family in FAMILIES.items() for one in family.published]
EVERY_TEMPLATE = pytest.mark.parametrize(("family", "published"), TEMPLATES)
TAGGED = "qwen", "glm 4.5", "glm 4.7", "minimax"

QUESTION = {"role": "user", "content": "Well?"}
PARAMETERS = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "count": {"type": "integer", "minimum": -5},
        "ratio": {"type": "number"},
        "is_on": {"type": "boolean"},
        "size": {"enum": ["1", "large"]},
        "code": {"anyOf": [{"type": "string", "pattern": r"^[a-c]\d$"}, {"type": "null"}]},
        "rows": {"type": "array", "items": {"$ref": "#/$defs/row"}},
    },
    "required": ["text"],
    "$defs": {"row": {"type": "object", "properties": {"cell": {"type": "string"}}}},
}
PLAIN = [
    "a",
    "é",
    "漢",
    " ",
    "\n",
    "\n\n",
    "\t",
    '"',
    "\\",
    "12",
    "true",
    "null",
    "{}",
    "<b>",
    "&lt;",
]
TAGS = ["</parameter>", "\n</parameter>\n", "</function>", "</invoke>", "<parameter=a>", "```"]


def tools(strict=False, parameters=PARAMETERS):
    return [
        {"function": {"name": "save", "parameters": parameters, "strict": strict}},
        {"function": {"name": "save.all"}},
    ]


def with_ids_from_messages(template):
    """Kimi's template as Moonshot has it. llama.cpp's queues ids, which the sandbox forbids."""
    template = re.sub(r".*\.ids\.append\(.*\n", "", template)
    template = template.replace("if tool_response_queue.ids", "if message.tool_call_id")
    return template.replace("tool_response_queue.ids.pop(0)", "message.tool_call_id")


class Answer(NamedTuple):
    reasoning: str
    content: str
    calls: list  # of names and parsed arguments
    finish: str


class Model:
    """The API's side of a family's model, whose tokens the test supplies."""

    def __init__(self, folder, family, published, markers_are_tokens=True, **settings):
        style, self.family = FAMILIES[family].style, family
        self.reasons = FAMILIES[family].reasons and published not in WITHOUT_REASONING
        if published:
            source = Path(PUBLISHED, f"{published}.jinja").read_text()
            style = style._replace(template=with_ids_from_messages(source))
        if not markers_are_tokens:
            style = style._replace(unflagged=[])
        self.control = [*style.special, *style.unflagged]
        self._theirs = chat_tokenizer("bytes", style)
        self._theirs.save_pretrained(folder)
        self.served = served_model(folder, **settings)
        self.tokenizer, self.ends = self.served.tokenizer, sorted(end_tokens(folder))
        self.vocabulary = LLTokenizer(self._theirs.backend_tokenizer.to_str(), eos_token=self.ends)

    def tokens(self, text):
        return (
            self._theirs.encode(text, add_special_tokens=False) if isinstance(text, str) else text
        )

    def spelt(self, text):
        """Its tokens as ordinary text, which is how a model quotes a user."""
        return [token for character in text for token in self.tokens(character)]

    def written(self, message, **fields):
        """The prompt, and what the template writes after it for the message, up to an end token."""
        prompt = chat_tokens(self.tokenizer, [QUESTION], **fields)
        fields["add_generation_prompt"] = False
        whole = chat_tokens(self.tokenizer, [QUESTION, message], **fields)
        start = next((at for at, token in enumerate(prompt) if whole[at] != token), len(prompt))
        ends = [at for at in range(start, len(whole)) if whole[at] in self.ends]
        return whole[:start], whole[start : min(ends, default=len(whole))]

    def request(self, fields, prompt=None):
        fields = {"messages": [QUESTION]} | fields
        request = ChatBody.parse(fields).to_request()
        if prompt is None:
            text = self.tokenizer.render_chat(request.conversation, "messages")
            prompt = self.tokenizer.encode(text, False, "messages", 1 << 19)
        return request, prompt, constraints_of(request, prompt, self.served)

    def matcher(self, prompt=None, **fields):
        _, _, constraints = self.request(fields, prompt)
        return matcher_of(constraints.grammar.text, self.vocabulary)

    def may_write(self, output, prompt=None, **fields):
        return accepts(self.matcher(prompt, **fields), self.tokens(output))

    def run(self, output, prompt, fields, at_once):
        request, prompt, constraints = self.request(fields, prompt)
        choice = OutputProcessor(0, prompt, request, self.served, constraints)
        samples = list(map(Sample, [*self.tokens(output), self.ends[0]]))
        whole = choice.push([], None)
        while not choice.finish:
            now, samples = samples[:at_once], samples[at_once:]
            whole.extend(choice.push(now, None if samples else "stop"))
        return whole, choice.checks()

    def answer(self, output, prompt=None, **fields):
        """The message, which is the same token by token, in threes and all at once."""
        answers = []
        for at_once in 1, 3, 1 << 20:
            whole, _ = self.run(output, prompt, fields, at_once)
            calls = [(one.name, json.loads(one.arguments)) for one in whole.tool_calls.values()]
            answers.append(Answer(whole.reasoning, whole.text, calls, whole.finish))
        assert answers[0] == answers[1] == answers[2]
        return answers[0]

    def violation(self, output, prompt=None, **fields):
        return asyncio.run(first_violation(self.run(output, prompt, fields, 1)[1]))


def message_of(reasoning="", content="", calls=()):
    message = {"role": "assistant", "content": content, "reasoning_content": reasoning}
    sent = [
        {"id": f"id{number}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for number, (name, arguments) in enumerate(calls)
    ]
    return message | {"tool_calls": sent}


def random_arguments(rng, pieces):
    def text():
        # An "a" follows each tag, or two together could truly end the value.
        chosen = rng.choices(pieces, k=rng.randint(0, 5))
        return "".join(piece if piece in PLAIN else piece + "a" for piece in chosen)

    optional = {
        "count": rng.randint(-5, 10**12),
        "ratio": rng.choice([0.5, -1e-07, 3]),
        "is_on": rng.random() < 0.5,
        "size": rng.choice(["1", "large"]),
        "code": rng.choice(["b7", None]),
        "rows": [{"cell": text()} for _ in range(rng.randint(0, 2))],
    }
    return {"text": text()} | {key: value for key, value in optional.items() if rng.random() < 0.5}


def random_answer(rng, model, pieces, must_call=False):
    is_harmony = model.family == "harmony"
    calls = [
        ("save", random_arguments(rng, pieces)) if rng.random() < 0.8 else ("save.all", {})
        for _ in range(rng.randint(must_call, 1 if is_harmony else 3))
    ]
    has_content = not calls or (not (must_call or is_harmony) and rng.random() < 0.5)
    content = "So <b>,\n\nit is." if has_content else ""
    reasoning = "First a < b.\nThen é." if model.reasons else ""
    return Answer(reasoning, content, calls, "tool_calls" if calls else "stop")
