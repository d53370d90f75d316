"""A grammar may spell any added token as text, and still name it by its id."""

import json
import random

import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer
from tokenizers import AddedToken, Tokenizer

from tests.support.downloads import SMOLLM2
from tests.support.grammars import SCHEMA
from workers.models.loading.files import locate
from workers.runner.grammars.vocabulary import load_vocabulary

EOS = 2
TEXTS = "<row>", "<think>", "</think>", "[CALL]", "<|im_start|>", "<|im_end|>", "<strip>"


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = Tokenizer.from_file(str(locate(SMOLLM2, weights=False) / "tokenizer.json"))
    tokenizer.add_tokens(["<row>", "<think>", "[CALL]", AddedToken("<strip>", rstrip=True)])
    tokenizer.add_special_tokens(["</think>"])
    return tokenizer


@pytest.fixture(scope="module")
def vocabulary(tokenizer, tmp_path_factory):
    tokenizer.save(str((folder := tmp_path_factory.mktemp("added")) / "tokenizer.json"))
    return load_vocabulary(folder, tokenizer.get_vocab_size() + 3, [EOS])


def walk(vocabulary, grammar, seed=0):
    """Draws at random from each mask. Returns the tokens before the end, and the masks."""
    matcher = LLMatcher(vocabulary, json.dumps({"grammars": [grammar]}), log_level=0)
    rng, tokens, masks = random.Random(seed), [], []
    while True:
        masks.append(matcher.compute_bitmask())
        assert not matcher.get_error()
        bits = np.unpackbits(np.frombuffer(masks[-1], np.uint8), bitorder="little")
        if (token := int(rng.choice(np.flatnonzero(bits)))) == EOS:
            return tokens, masks
        tokens.append(token)
        assert matcher.consume_token(token)


@pytest.mark.parametrize("text", TEXTS)
def test_a_constant(tokenizer, vocabulary, text):
    tokens, _ = walk(vocabulary, {"json_schema": {"const": f"a{text} b"}})
    assert json.loads(tokenizer.decode(tokens, skip_special_tokens=True)) == f"a{text} b"


def test_a_choice(tokenizer, vocabulary):
    grammar = {"lark_grammar": "start: " + " | ".join(map(json.dumps, TEXTS))}
    outputs = (walk(vocabulary, grammar, seed)[0] for seed in range(100))
    assert set(tokenizer.decode_batch([*outputs], skip_special_tokens=True)) == set(TEXTS)


@pytest.mark.parametrize("text", ["<think>", "</think>", "[CALL]"])
def test_a_marker_by_its_id(tokenizer, vocabulary, text):
    marker = tokenizer.token_to_id(text)
    tokens, _ = walk(vocabulary, {"lark_grammar": f'start: /[a-z]{{2}}/ <[{marker}]> "a<row>"'})
    assert marker in tokens
    assert tokenizer.decode(tokens, skip_special_tokens=False)[2:] == f"{text}a<row>"


def test_a_marker_by_its_name(tokenizer, vocabulary):
    tokens, _ = walk(vocabulary, {"lark_grammar": "start: <think> </think>"})
    assert tokens == [tokenizer.token_to_id("<think>"), tokenizer.token_to_id("</think>")]


def test_other_grammars_have_the_masks_of_the_models_own_tokenizer(tokenizer, vocabulary):
    own = LLTokenizer(tokenizer.to_str(), vocabulary.vocab_size, [EOS])
    free_text = {"lark_grammar": 'start: "Grüße, 世界: " /(?s:.){40}/'}
    for grammar in {"json_schema": SCHEMA}, free_text:
        assert walk(vocabulary, grammar) == walk(own, grammar)
