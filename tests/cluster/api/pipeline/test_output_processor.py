"""From tokens to streamed text: whole characters, stop strings and special tokens."""

import random

import pytest
from tokenizers import Tokenizer as RustTokenizer
from tokenizers import decoders, models
from transformers import PreTrainedTokenizerFast

from cluster.api.openai.completions import CompletionBody
from cluster.api.pipeline.constraints import OutputConstraints
from cluster.api.pipeline.output_processor import OutputProcessor
from tests.support.models import EOS
from tests.support.scripted_api import served_model
from workers.protocol.requests import Sample


def stream(model, tokens, at_once=1, finish="length", **fields):
    """The pieces of text, the finish reason and the count of tokens."""
    request = CompletionBody.parse({"prompt": "A", **fields}).to_request()
    choice = OutputProcessor(0, [65], request, model, OutputConstraints())
    samples, pieces = [Sample(token) for token in tokens], []
    for start in range(0, len(samples), at_once):
        is_last = start + at_once >= len(samples)
        if not choice.finish:
            pieces.append(choice.push(samples[start:][:at_once], finish if is_last else None).text)
    return pieces, choice.finish, choice.tokens


@pytest.mark.parametrize(
    ("tokens", "fields", "expected"),
    [
        ("😀!".encode(), {}, (["", "", "", "😀", "!"], "length", 5)),
        ("a😀".encode()[:3], {}, (["a", "", "\ufffd"], "length", 3)),
        ("\ufffdb".encode(), {}, (["", "", "", "\ufffdb"], "length", 4)),
        ("\ufffd".encode(), {}, (["", "", "\ufffd"], "length", 3)),
        (b"aENDb", {"stop": "END"}, (["a", "", "", ""], "stop", 4)),
        (b"aEN", {"stop": "END"}, (["a", "", "EN"], "length", 3)),
        (b"EENDb", {"stop": "END"}, (["", "E", "", ""], "stop", 4)),
        (
            b"aENDb",
            {"stop": "END", "include_stop_str_in_output": True},
            (["a", "", "", "END"], "stop", 4),
        ),
        ("é!".encode(), {"stop": "é"}, (["", ""], "stop", 2)),
        (b"abc", {"stop": ["bc", "abc"]}, (["", "", ""], "stop", 3)),
        (b"x.y.", {"stop": ".", "min_tokens": 3}, (["x", ".", "y", ""], "stop", 4)),
        ([69, EOS], {"stop": "END", "finish": "stop"}, (["", "E"], "stop", 2)),
        (b"ab", {"finish": "stop"}, (["a", ""], "stop", 2)),
        ([EOS, 97], {}, (["", "a"], "length", 2)),
        ([EOS, 97], {"skip_special_tokens": False}, (["</s>", "a"], "length", 2)),
    ],
)
def test_streamed_text(model, tokens, fields, expected):
    assert stream(model, tokens, **fields) == expected


@pytest.mark.parametrize("seed", range(10))
def test_the_pieces_join_to_the_whole_text_up_to_its_first_stop(model, seed):
    rng = random.Random(seed)
    for _ in range(50):
        parts = [b"a", b"b", b" ", "é".encode(), "😀".encode(), "\ufffd".encode(), b"\xf0", b"\x9f"]
        data, stop = b"".join(rng.choices(parts, k=20)), "".join(rng.choices("ab é😀", k=3))
        pieces, finish, _ = stream(model, data, rng.randint(1, 4), stop=stop)
        before, found, _ = data.decode(errors="replace").partition(stop)
        assert ("".join(pieces), finish) == (before, "stop" if found else "length")


def test_a_sentencepiece_tokenizer_keeps_its_spaces_and_its_bytes(tmp_path):
    pieces = ["a", "▁world", "<0xC3>", "<0xA9>", "!", "<0xEF>", "<0xBF>", "<0xBD>"]
    rust = RustTokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    rust.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    PreTrainedTokenizerFast(tokenizer_object=rust).save_pretrained(tmp_path)
    model = served_model(tmp_path)
    texts, _, _ = stream(model, [1, 2, 3, 1, 2, 3, 2])
    assert texts == [" world", "", "é", " world", "", "é", "\ufffd"]
    assert b"".join(map(model.tokenizer.token_bytes, [1, 2, 3])) == " worldé".encode()
    assert "".join(stream(model, [5, 6, 7] * 50 + [2, 3])[0]) == "\ufffd" * 50 + "é"
