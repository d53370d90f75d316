"""The bounds on the tokenizer's work."""

import os
import subprocess
import sys

import pytest

from cluster.api.protocol.errors import ApiError


def test_a_huge_text_is_refused_by_its_start(model, monkeypatch):
    lengths, encode = [], model.tokenizer._encoding
    monkeypatch.setattr(
        model.tokenizer, "_encoding", lambda text, *a: lengths.append(len(text)) or encode(text, *a)
    )
    with pytest.raises(ApiError, match="far longer"):
        model.tokenizer.encode("word " * 3_000_000, True, "prompt", most=512)
    assert lengths == [1 << 18]


def test_hiding_pytorch_from_transformers_prints_no_warning():
    script = (
        "from cluster.api.tokenization.tokenizer import without_torch\n"
        "with without_torch(): import transformers\n"
        "print(transformers.is_torch_available())"
    )
    env = {name: v for name, v in os.environ.items() if not name.startswith("TRANSFORMERS_")}
    ended = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert ended.stdout == "False\n" and "PyTorch" not in ended.stderr
