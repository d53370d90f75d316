"""The Dockerfile against the code and the chart. No test builds an image."""

import re
import tomllib
from importlib.metadata import version
from importlib.util import find_spec
from itertools import product
from unittest import mock

import pytest
import torch
import yaml
from packaging.requirements import Requirement

from tests.support.chart import CHART
from tests.support.requirements import require
from workers.backends.attention import AttentionShape, KVStore
from workers.backends.cuda import FLASHINFER_HEAD_DIMS

DOCKERFILE = (CHART.parent / "Dockerfile").read_text()
ARGS = dict(re.findall(r"^ARG (\w+)=(.*)$", DOCKERFILE, re.M))
PROJECT = tomllib.loads((CHART.parent / "pyproject.toml").read_text())["project"]
VALUES = yaml.safe_load((CHART / "values.yaml").read_text())


def test_the_versions_agree():
    wanted = map(Requirement, PROJECT["dependencies"] + PROJECT["optional-dependencies"]["cuda"])
    allowed = {requirement.name: requirement.specifier for requirement in wanted}
    assert ARGS["TORCH_VERSION"] in allowed["torch"]
    assert ARGS["FLASHINFER_VERSION"] in allowed["flashinfer-python"]
    assert ARGS["RAY_VERSION"] in allowed["ray"]
    assert ARGS["RAY_VERSION"] == VALUES["image"]["rayVersion"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == PROJECT["version"]


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_the_image_has_the_user_of_the_chart(target):
    (stage,) = re.findall(rf"^FROM \S+ AS {target}$(.*?)(?=^FROM|\Z)", DOCKERFILE, re.M | re.S)
    user = "{runAsUser}:{runAsGroup}".format(**VALUES["podSecurityContext"])
    assert re.findall(r"^USER (.*)$", stage, re.M) == [user]


def test_the_kernels_built_are_those_that_the_back_end_loads(monkeypatch, tmp_path):
    require(find_spec("flashinfer"), "`make test` installs FlashInfer's Python")
    assert version("flashinfer-python") == ARGS["FLASHINFER_VERSION"]
    from flashinfer.jit import core, env

    for folder in "FLASHINFER_GEN_SRC_DIR", "FLASHINFER_JIT_DIR", "FLASHINFER_AOT_DIR":
        monkeypatch.setattr(env, folder, tmp_path / folder)
    monkeypatch.setattr(core, "check_cuda_arch", lambda: None)
    monkeypatch.setattr("flashinfer.jit.build_jit_specs", compile_to_empty_files)
    (script,) = re.findall(r"<<'KERNELS'\n(.*)^KERNELS$", DOCKERFILE, re.M | re.S)
    exec(script, {})
    built = {path.stem for path in env.FLASHINFER_AOT_DIR.glob("*/*.so")}

    loaded = set()

    def load(path):
        loaded.add(path)
        return mock.Mock(plan=lambda *_: [0] * 15)

    monkeypatch.setenv("FLASHINFER_DISABLE_JIT", "1")
    monkeypatch.setattr("tvm_ffi.load_module", load)
    use_every_kernel(monkeypatch)
    assert loaded == {str(env.FLASHINFER_AOT_DIR / name / f"{name}.so") for name in built}


def compile_to_empty_files(specs, verbose):
    for spec in specs:
        assert all(source.is_file() for source in spec.sources)
        spec.jit_library_path.parent.mkdir(parents=True)
        spec.jit_library_path.touch()


def use_every_kernel(monkeypatch):
    """As in the dry run, but with FlashInfer's own way of finding a module."""
    import flashinfer

    from tests.support import flashinfer_dry_run
    from workers.backends.flashinfer_attention import DecodeAttention
    from workers.backends.flashinfer_backend import FlashInferBackend

    finders = [
        (flashinfer.prefill, "_gen_batch_prefill_primary_module"),
        (flashinfer.prefill, "_gen_batch_prefill_independent_paged_module"),
        (flashinfer.prefill, "get_batch_prefill_module"),
        (flashinfer.norm, "get_norm_module"),
        (flashinfer.rope, "get_rope_module"),
        (flashinfer.activation, "get_act_and_mul_module"),
    ]
    # Without their caches, which other tests share.
    real = {name: getattr(module, name) for module, name in finders}
    real = {name: getattr(finder, "__wrapped__", finder) for name, finder in real.items()}
    flashinfer_dry_run.install(monkeypatch)
    for module, name in [*finders, (flashinfer.decode, "get_batch_prefill_module")]:
        monkeypatch.setattr(module, name, real[name])

    kinds = (torch.bfloat16, None), (torch.bfloat16, 50.0), (torch.float16, None)
    for (dtype, cap), dim, is_fp8 in product(kinds, FLASHINFER_HEAD_DIMS, (False, True)):
        backend = FlashInferBackend(torch.device("cpu"), dtype)
        shape = AttentionShape(1, 1, dim, 1.0, (None, 8), cap)
        pools, x = shape.pools("target"), torch.zeros(1, 3 * dim, dtype=dtype)
        store = KVStore(pools, {pool.id: 1 for pool in pools}, 16, x, is_fp8)
        backend.add_rms_norm(x, x, x[0], 1e-6)
        backend.silu_and_mul(x)
        backend.gelu_and_mul(x)
        backend.rope(torch.zeros(1, dim), torch.zeros(1, dtype=torch.int64), shape)(x)
        decode = DecodeAttention(shape, store, backend.upload, backend._workspace, 1, 16)
        for attention in backend.attention(shape, store), decode:
            attention.plan([store.scratch_chunk(1)])
            for layer in store.layers:
                attention.attend(layer, x)
