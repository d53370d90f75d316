"""`baton serve --device cuda` under real Ray, on the machine's GPU or else the emulated one."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from benchmarks.server import serving
from tests.gpu.device import IS_EMULATED
from tests.support.api import CHAT, Api
from tests.support.clusters import python_path_with
from tests.support.downloads import SMOLLM2
from tests.support.models import prompt_of
from tests.support.reference import reference_logprobs
from workers.models.loading.files import locate

pytestmark = pytest.mark.timeout(1800)  # on a card, the first start compiles FlashInfer's kernels

QUESTION = {"role": "user", "content": "What is the capital of France?"}
PROMPTS = [
    "My aunt keeps bees on her roof, and says that they dance. " * 4,  # of two chunks
    "I have rice, two eggs and an onion at home. For dinner, I",
    "def mean(values):",
    "The ship made 37 miles on the first day, and",
]


def environment(replays_folder):
    if not IS_EMULATED:
        return os.environ
    return os.environ | {
        "PYTHONPATH": python_path_with("emulated"),
        "RAY_OVERRIDE_RESOURCES": json.dumps({"GPU": 1}),
        "BATON_EMULATED_GPU_GIB": "4",  # so that memory is what bounds the pools
        "REPLAYS_FOLDER": str(replays_folder),
    }


def assert_within_twice_the_error_of_transformers(folder, answers):
    ours, theirs = [], []
    for (choice,) in (answer["choices"] for answer in answers):
        prompt, tokens = choice["prompt_token_ids"], choice["token_ids"]
        exact, rounded = (
            reference_logprobs(folder, prompt, tokens, dtype)[range(len(tokens)), tokens]
            for dtype in (torch.float32, torch.bfloat16)
        )
        ours.append(torch.tensor(choice["logprobs"]["token_logprobs"]) - exact)
        theirs.append(rounded - exact)
    our_error, their_error = (torch.cat(errors).abs().mean() for errors in (ours, theirs))
    print(f"The mean error of a logprob is {our_error:.4f}, and {their_error:.4f} in transformers")
    assert our_error <= 2 * their_error


def test_smollm2_answers_through_the_split_in_bfloat16_with_graphs(tmp_path):
    folder, replays = str(locate(SMOLLM2, weights=True)), tmp_path / "replays"
    replays.mkdir()
    flags = ["--device=cuda", "--prefill=1", "--decode=1", "--disaggregate=always"]
    flags += ["--max-batch-tokens=32", "--max-model-len=512"]
    with (
        (tmp_path / "log").open("w") as log,
        serving(SMOLLM2, *flags, env=environment(replays), stdout=log, stderr=log) as server,
    ):
        api = Api(server.port, folder)
        pids = [worker["pid"] for worker in api.workers()]
        body = {"messages": [QUESTION], "temperature": 0}
        assert "Paris" in api.call(CHAT, body)[1]["choices"][0]["message"]["content"]
        with ThreadPoolExecutor() as pool:
            # Sampled, since the logprob of the likeliest token is near 0 whatever the error.
            complete = partial(api.complete, max_tokens=24, temperature=1, seed=0)
            answers = list(pool.map(complete, PROMPTS))
        api.wait_until_clean()
        assert api.total("kv_bytes_sent", "prefill") == api.total("kv_bytes_received", "decode") > 0
        assert [worker["pid"] for worker in api.workers()] == pids
        (decode,) = api.workers("decode")
    assert_within_twice_the_error_of_transformers(folder, answers)
    said = (tmp_path / "log").read_text()
    assert said.count("cuda, bfloat16") == said.count("(FA2), CUDA graphs") == 2, said
    assert "Violation" not in said
    if IS_EMULATED:
        assert len((replays / str(decode["pid"])).read_text()) >= 24


@pytest.mark.parametrize(("prefill", "decode"), [(0, 2), (1, 2), (2, 1), (2, 2)])
@pytest.mark.parametrize("model", ["llama3", "mixtral"])
def test_nccl_and_graphs_match_transformers(tiny, model, prefill, decode):
    if torch.cuda.device_count() < prefill + decode:
        pytest.skip(f"needs {prefill + decode} cards: it is for Ray's placement of NCCL's ranks")
    flags = [f"--prefill={min(prefill, 1)}", "--disaggregate=always", "--dtype=bfloat16"]
    flags += [f"--tensor-parallel={prefill or 1}", f"--decode-tensor-parallel={decode}"]
    with serving(tiny(model), *flags) as server:
        answer = Api(server.port, tiny(model)).complete(prompt_of(100), max_tokens=60)
    assert_within_twice_the_error_of_transformers(tiny(model), [answer])
