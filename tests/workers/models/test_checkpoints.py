"""Reading sharded safetensors."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.models import CONFIGS, prompt_of, save_model
from tests.support.ranks import on_ranks
from tests.support.slices import assert_exact, plain_backend, run_prompt
from workers.config.errors import StartupError
from workers.config.settings import WorkerConfig
from workers.models.loading import checkpoint
from workers.models.loading.model_source import ModelSource

PROMPT = prompt_of(30)


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    save_model(CONFIGS["mixtral"](), folder, max_shard_size="300KB")
    assert len(shards_of(folder)) > 3
    return folder


@pytest.fixture
def folder(sharded, tmp_path):
    return shutil.copytree(sharded, tmp_path / "model")


def shards_of(folder):
    return sorted(folder.glob("*.safetensors"))


def mappings_of(folder):
    maps = Path("/proc/self/maps").read_text()
    found = re.findall(rf"^(\w+)-(\w+) .* {re.escape(str(folder))}/", maps, re.MULTILINE)
    return [range(int(start, 16), int(end, 16)) for start, end in found]


class FileReads(TorchDispatchMode):
    """Counts the bytes that this thread's operations take from the folder's mapped files."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.bytes, self.most_mapped = folder, 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default):
            source, mappings = args[-1], mappings_of(self.folder)
            self.bytes += source.nbytes * any(source.data_ptr() in own for own in mappings)
            self.most_mapped = max(self.most_mapped, len(mappings))
        return func(*args, **kwargs or {})


def test_a_rank_copies_only_its_slice_from_one_mapped_shard_at_a_time(folder):
    source = ModelSource(WorkerConfig(model=str(folder)))
    tensors = {k: t.nbytes for shard in shards_of(folder) for k, t in load_file(shard).items()}
    repeated = sum(size for name, size in tensors.items() if re.search(r"norm|\.gate\.", name))

    def load(ranks):
        with FileReads(folder) as reads:
            model = source.load(plain_backend(None), ranks)
        return reads, model

    ((whole, _),), halves = on_ranks(1, load), [reads.bytes for reads, _ in on_ranks(2, load)]
    assert (whole.bytes, whole.most_mapped) == (sum(tensors.values()), 1)
    assert sum(halves) == whole.bytes + repeated and max(halves) < 0.6 * whole.bytes
    assert not mappings_of(folder)


def test_only_the_first_rank_reports_progress(sharded, monkeypatch, capsys):
    monkeypatch.setattr(checkpoint, "PROGRESS_EVERY_S", 0)
    results = run_prompt(sharded, PROMPT, 2)
    lines = capsys.readouterr().err.splitlines()
    assert lines == [f"Loading weights: {done} of 41 tensors" for done in range(1, 42)]
    assert_exact(sharded, PROMPT, results)


EXPERT = "model.layers.1.block_sparse_moe.experts.3.w2.weight"


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (EXPERT, None, f"no tensor {EXPERT}"),
        ("lm_head.weight", None, "no tensor lm_head.weight"),
        (EXPERT.replace("3", "4"), torch.zeros(96, 72), "experts.4.w2.weight has no place"),
        ("model.layers.0.self_attn.q_proj.bias", torch.zeros(256), "q_proj.bias has no place"),
        (EXPERT, torch.zeros(72, 96), r"is \(72, 96\); the config says \(96, 72\)"),
        (EXPERT, torch.zeros(96, 72, dtype=torch.int8), "is torch.int8"),
    ],
)
def test_a_missing_unexpected_or_unsuitable_tensor_is_named(folder, name, tensor, message):
    for number, shard in enumerate(shards_of(folder)):
        tensors = {k: t.clone() for k, t in load_file(shard).items() if k != name}
        save_file(tensors | ({} if number or tensor is None else {name: tensor}), shard)
    with pytest.raises(StartupError, match=message):
        run_prompt(folder, PROMPT)


def test_a_missing_or_repeated_shard_is_named(folder):
    first, second, *_ = shards_of(folder)
    second.unlink()
    with pytest.raises(StartupError, match=second.name):
        run_prompt(folder, PROMPT)
    shutil.copy(first, second)
    with pytest.raises(StartupError, match=f"is in {second.name} and in another shard"):
        run_prompt(folder, PROMPT)


def test_an_old_index_and_old_buffers_are_passed_over(sharded, folder):
    tensors = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(32)}
    for shard in shards_of(folder):
        tensors |= load_file(shard)
        shard.unlink()
    save_file(tensors, folder / "model.safetensors")
    assert_exact(sharded, PROMPT, run_prompt(folder, PROMPT))
