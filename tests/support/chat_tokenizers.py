"""Small tokenizers and chat templates, in the styles of published ones."""

from typing import NamedTuple

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from tokenizers.processors import TemplateProcessing
from transformers.convert_slow_tokenizer import bytes_to_unicode

from cluster.api.openai.tokenizing import TokenizeChat

USER, ASSISTANT, END = "<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>", "<\uff5cend▁of▁turn\uff5c>"
SPARE = "<|spare|>"  # special, and in no template
ROW = "<row>"  # added, and neither special nor in a template


class Style(NamedTuple):
    template: str
    special: list[str]
    unflagged: list[str]

    @property
    def control(self):
        return ["<s>", "</s>", *self.special, *self.unflagged]


STYLES = {
    "chatml": Style(
        "{% if tools %}<|im_start|>system\n{% for t in tools %}{{ t | tojson }}\n{% endfor %}"
        "{{ note }}<|im_end|>\n{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{% if m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>"
        "{% else %}{{ m.content }}{% endif %}{% for c in m.tool_calls %}"
        "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
        ["<|im_start|>", "<|im_end|>"],
        [
            "<think>",
            "</think>",
            "<tool_call>",
            "</tool_call>",
            "<tool_response>",
            "</tool_response>",
        ],
    ),
    # Its turns are not flagged, and it knows nothing of tools.
    "deepseek": Style(
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ m.content }}"
        f"{{% elif m.role == 'user' %}}{USER}{{{{ m.content }}}}"
        f"{{% elif m.role == 'assistant' %}}{ASSISTANT}{{{{ m.content }}}}{END}{{% endif %}}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}{ASSISTANT}{{% endif %}}",
        [END],
        [USER, ASSISTANT],
    ),
    # It writes JSON in ASCII, and Python's `repr`.
    "mistral": Style(
        "{{ bos_token }}{% if tools %}[TOOLS]{{ tools | tojson(ensure_ascii=true) }}{% endif %}"
        "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content }}"
        "{% if m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls }}{% endif %}{{ eos_token }}"
        "{% else %}[INST] {{ m.tool_call_id }}{{ m.content | trim }} [/INST]"
        "{% endif %}{% endfor %}",
        ["[INST]", "[/INST]", "[TOOLS]", "[TOOL_CALLS]"],
        [],
    ),
    # It makes tokens out of pieces, joins fields with nothing between, and changes their case.
    "careless": Style(
        "{% for t in tools or [] %}{% for part in (t.function, t.function.parameters) %}"
        "{% for key, value in (part or {}).items() %}<{{ key }}>{{ value | string | lower }}"
        "{% endfor %}{% endfor %}{% endfor %}{% for m in messages %}<|{{ m.role }}|>"
        "{% if m.name %}<|{{ m.name }}|>{% endif %}{{ m.tool_call_id }}{{ m.content | trim }}"
        "{% for c in m.tool_calls %}{{ c.function.arguments }}{% endfor %}"
        "{% if m.role == 'assistant' %}END_OF_TURN{% endif %}{% endfor %}",
        ["END_OF_TURN"],
        ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"],
    ),
}
KINDS = "bytes", "metaspace", "prepended", "stripping", "unigram"
_MERGES = [("<", "|"), ("|", ">"), ("i", "m"), ("e", "n"), ("en", "d")]


def chat_tokenizer(kind, style, spare=True):
    """`</s>` is its `eos_token`. Without `spare` it lacks `SPARE`, and no other id changes."""
    backend = _backend(kind, style)
    is_normalized, strips = kind in ("prepended", "unigram"), kind == "stripping"
    for text in [*style.control, ROW, *([SPARE] if spare else [])]:
        special = text not in (*style.unflagged, ROW)
        # After a prepending normalizer, a normalized token is found only after a space.
        normalized = is_normalized and (kind != "prepended" or text == ROW)
        token = AddedToken(
            text, special=special, normalized=normalized, lstrip=strips, rstrip=strips
        )
        backend.add_tokens([token])
    bos = "<s>", backend.token_to_id("<s>")
    backend.post_processor = TemplateProcessing("<s> $A", special_tokens=[bos])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=style.template
    )


def _backend(kind, style):
    if kind in ("bytes", "stripping"):
        backend = Tokenizer(_bpe(bytes_to_unicode().values(), _MERGES))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=kind == "stripping")
        backend.decoder = decoders.ByteLevel()
        return backend
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *map(chr, range(33, 127)), "▁"]
    if kind == "unigram":  # which has the special tokens among its pieces, and prefers them
        scored = [(piece, -1.0) for piece in ["<unk>", *pieces, "<s>", "</s>", *style.special]]
        backend = Tokenizer(models.Unigram(scored, unk_id=0, byte_fallback=True))
        backend.normalizer = normalizers.NFKC()
    else:
        backend = Tokenizer(_bpe(pieces, [*_MERGES, ("▁", "a")], byte_fallback=True))
    if kind == "prepended":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps)
    return backend


def _bpe(letters, merges, **options):
    pieces = [*letters, *map("".join, merges)]
    return models.BPE({piece: id for id, piece in enumerate(pieces)}, merges, **options)


def chat_tokens(tokenizer, messages, **fields):
    """The prompt that one of Baton's tokenizers makes of these."""
    body = TokenizeChat.parse({"messages": messages, **fields})
    return tokenizer.encode(
        tokenizer.render_chat(body.to_conversation(), "messages"),
        body.add_special_tokens,
        "messages",
        1 << 19,
    )


def chat_text(tokenizer, messages, **fields):
    return tokenizer.decode(chat_tokens(tokenizer, messages, **fields), skip_special_tokens=False)
