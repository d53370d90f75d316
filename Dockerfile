# docker build --target cuda -t baton:0.1.0-cuda .
# docker build --target cpu -t baton:0.1.0-cpu --build-arg TORCH_INDEX=URL .

# The major version must be the one that PyTorch's default wheel was built with.
ARG CUDA_VERSION=13.0.2
ARG TORCH_VERSION=2.13.0
# The chart's image.rayVersion must be the same.
ARG RAY_VERSION=2.61.0
ARG FLASHINFER_VERSION=0.7.8
ARG DEBIAN_FRONTEND=noninteractive


# The dependencies alone, so that a change to Baton reuses every large layer.
FROM ubuntu:24.04 AS venv
ARG DEBIAN_FRONTEND
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates python3-venv
RUN python3 -m venv /opt/baton
ENV PATH=/opt/baton/bin:$PATH PIP_NO_CACHE_DIR=1
COPY pyproject.toml /source/
RUN python - <<'EOF'
import tomllib
from pathlib import Path

project = tomllib.loads(Path("/source/pyproject.toml").read_text())["project"]
Path("/cpu.txt").write_text("\n".join(project["dependencies"]))
Path("/cuda.txt").write_text("\n".join(project["optional-dependencies"]["cuda"]))
EOF


FROM venv AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source


FROM venv AS cpu-packages
ARG TORCH_VERSION RAY_VERSION
# PyTorch's index of CPU wheels. Without it, gigabytes of CUDA libraries come too.
ARG TORCH_INDEX
RUN pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} "torch==$TORCH_VERSION"
RUN pip install -r /cpu.txt "torch==$TORCH_VERSION" "ray==$RAY_VERSION"


FROM venv AS cuda-packages
ARG TORCH_VERSION RAY_VERSION FLASHINFER_VERSION
RUN pip install -r /cpu.txt -r /cuda.txt \
    "torch==$TORCH_VERSION" "ray==$RAY_VERSION" "flashinfer-python==$FLASHINFER_VERSION"


# FlashInfer loads a module that is in its own data/aot folder, and then needs no compiler.
FROM nvidia/cuda:${CUDA_VERSION}-devel-ubuntu24.04 AS kernels
ARG DEBIAN_FRONTEND
RUN apt-get update && apt-get install -y --no-install-recommends python3-dev
COPY --from=cuda-packages /opt/baton /opt/baton
# A100 and A10, L4 and L40, H100 and H200, B200. Name only your own GPUs for a shorter build.
ARG FLASHINFER_CUDA_ARCH_LIST="8.0 8.9 9.0a 10.0a"
# How many compilers run at once.
ARG MAX_JOBS=8
ENV PATH=/opt/baton/bin:$PATH FLASHINFER_USE_CUDA_NORM=1
RUN python - <<'KERNELS'
import shutil
from itertools import product

import torch
from flashinfer.jit import build_jit_specs, gen_act_and_mul_module
from flashinfer.jit.attention.modules import _gen_batch_prefill_primary_module
from flashinfer.jit.attention.modules import gen_batch_mla_module, gen_batch_prefill_module
from flashinfer.jit.norm import gen_norm_module
from flashinfer.jit.rope import gen_rope_module

specs = [gen_norm_module(), gen_rope_module(), *map(gen_act_and_mul_module, ("silu", "gelu_tanh"))]
# Only Gemma 2 caps its scores, and it does not run in float16.
kinds = (torch.bfloat16, False), (torch.bfloat16, True), (torch.float16, False)
# Decoding on tensor cores, masks and multi-item scoring are all in the prefill module.
for (dtype, cap), dim, window, fp8 in product(kinds, (64, 128, 256), (False, True), (False, True)):
    types = dtype, torch.float8_e4m3fn if fp8 else dtype, dtype, torch.int32
    specs.append(_gen_batch_prefill_primary_module("fa2", *types, dim, dim, 0, window, cap, False))
# FA3 is for Hopper alone, and for layers with a 16-bit cache and no window.
for (dtype, cap), dim in product(kinds, (64, 128, 256)):
    types = dtype, dtype, dtype, torch.int32
    specs.append(gen_batch_prefill_module("fa3", *types, dim, dim, 0, False, cap, False))
# Latent attention reads an FP8 cache only with bfloat16 queries.
latent_kinds = [(torch.float16,) * 2, (torch.bfloat16,) * 2, (torch.bfloat16, torch.float8_e4m3fn)]
for kernel, (dtype, cache) in product(("fa2", "fa3"), latent_kinds):
    specs.append(gen_batch_mla_module(kernel, dtype, cache, dtype, torch.int32, 512, 64, False))
build_jit_specs(specs, verbose=True)
for spec in specs:
    spec.aot_path.parent.mkdir(parents=True)
    shutil.copy(spec.jit_library_path, spec.aot_path)
KERNELS


FROM ubuntu:24.04 AS cpu
ARG DEBIAN_FRONTEND
# Each worker compiles its kernels as it starts, for its own processor and model.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3 gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=cpu-packages /opt/baton /opt/baton
ENV PATH=/opt/baton/bin:$PATH HOME=/home/ubuntu
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-cache-dir --no-deps /wheel/*
USER 1000:1000
WORKDIR /home/ubuntu
# Without this file, a Ray head asks the clouds' metadata services where it runs.
RUN echo '{}' > ray_bootstrap_config.yaml
EXPOSE 8000
CMD ["baton", "--help"]


FROM nvidia/cuda:${CUDA_VERSION}-base-ubuntu24.04 AS cuda
ARG DEBIAN_FRONTEND
# Triton builds its launcher against Python's headers.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3-dev gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=kernels /opt/baton /opt/baton
# There is no nvcc here, and with this a missing kernel says so.
ENV PATH=/opt/baton/bin:$PATH HOME=/home/ubuntu FLASHINFER_DISABLE_JIT=1
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-cache-dir --no-deps /wheel/*
USER 1000:1000
WORKDIR /home/ubuntu
RUN echo '{}' > ray_bootstrap_config.yaml
EXPOSE 8000
CMD ["baton", "--help"]
