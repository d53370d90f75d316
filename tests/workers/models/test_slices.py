"""Each rank loads a slice, and together they are the model."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.models import llama, neo, prompt_of, save_model
from tests.support.reference import TOLERANCE, reference_logprobs
from tests.support.slices import BLOCK, run_prompt
from workers.backends.cpu.native.backend import NativeBackend
from workers.config.errors import StartupError
from workers.config.settings import WorkerConfig
from workers.models.loading.model_source import ModelSource

PROMPT = [*prompt_of(40), 259, 0]


def assert_as_transformers(folder, results, tolerance=TOLERANCE):
    expected = reference_logprobs(str(folder), PROMPT[:1], [*PROMPT[1:], 0])
    for result in results:
        torch.testing.assert_close(result.logprobs, expected, atol=tolerance, rtol=0)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Four ranks repeat Llama's KV heads, and its last has no part of the MLP."""
    options = {"attention_bias": True, "mlp_bias": True, "num_attention_heads": 4}
    configs = {"llama": llama(vocab_size=261, intermediate_size=40, **options)}
    configs["neo"] = neo(8, num_heads=4)
    root = tmp_path_factory.mktemp("sliced")
    for name, config in configs.items():
        save_model(config, root / name, max_shard_size="200KB" if name == "neo" else "1GB")
    return root


@pytest.mark.parametrize("model", ["llama", "neo"])
def test_every_rank_at_every_tp_size_has_the_same_logits_and_identity(folders, model):
    results = [r for tp_size in (1, 2, 4) for r in run_prompt(folders / model, PROMPT, tp_size)]
    assert_as_transformers(folders / model, results)
    assert all(result.identity == results[0].identity for result in results)


def test_random_weights_are_the_same_at_every_tp_size(folders):
    one, four = (run_prompt(folders / "llama", PROMPT, w, random_weights=True)[-1] for w in (1, 4))
    torch.testing.assert_close(four.logprobs, one.logprobs)
    assert four.identity == one.identity


def test_a_native_recording_never_leaves_out_a_collective(tiny):
    def native(shape):
        return NativeBackend(torch.bfloat16, 1, shape, BLOCK)

    assert_as_transformers(tiny("llama3"), run_prompt(tiny("llama3"), PROMPT, 2, native), 0.15)


def test_any_change_to_a_weight_changes_the_identity(folders, tmp_path):
    folder = shutil.copytree(folders / "llama", tmp_path / "model")
    tensors = load_file(folders / "llama" / "model.safetensors")
    seen = [run_prompt(folder, [0], 4)[0].identity["weights"]]

    def change(name, tensor):
        save_file(tensors | {name: tensor}, folder / "model.safetensors")
        seen.append(run_prompt(folder, [0], 4)[0].identity["weights"])

    for name in [name for name in tensors if "layers.0" not in name]:
        nudged = tensors[name].clone()
        nudged.view(torch.int32).view(-1)[-1] ^= 1
        change(name, nudged)
    for axis in 0, 1:
        change("lm_head.weight", tensors["lm_head.weight"].flip(axis))
    assert len(set(seen)) == len(seen) > 20


def test_a_tp_size_that_does_not_divide_the_heads_is_refused(tiny):
    source = ModelSource(WorkerConfig(model=tiny("llama")))
    with pytest.raises(StartupError, match=r"tensor_parallel is 3.* 6 heads.* 2 KV.*: 1, 2, 6$"):
        source.check_tp_size(3)
