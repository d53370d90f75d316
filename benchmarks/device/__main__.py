"""Measures the engine and the transfer on random weights, as shares of this device's limits."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.device.child import child
from benchmarks.device.engine import Driver, serve_prefills
from benchmarks.device.limits import copy_bytes_per_s, matrix_flops_per_s
from benchmarks.device.shapes import SHAPES, Shape
from benchmarks.device.transfer import write_bytes_per_s
from workers.config import WorkerConfig
from workers.request import SamplingParams

SAMPLED = SamplingParams(temperature=0.8, top_p=0.95)

Row = tuple[str, str, str]


def measure(shape: Shape, config: WorkerConfig) -> Iterator[Row]:
    driver = Driver(config)
    info, tokens = driver.engine.info, shape.prefill_tokens
    device, dtype = torch.device(info.device), getattr(torch, info.dtype)
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    yield name, info.dtype, info.kernels
    token_bytes = shape.layers * shape.kv_width * dtype.itemsize
    copy_rate = copy_bytes_per_s(device, 4 * tokens * token_bytes)
    matrix_rate = matrix_flops_per_s(device, dtype, 2 * shape.hidden)
    yield "Limits", f"{2 * copy_rate / 1e9:,.0f} GB/s", f"{matrix_rate / 1e12:,.1f} TFLOP/s"

    for sequences, sampling, label in [
        (1, SamplingParams(), ""),
        (1, SAMPLED, ", top-p"),
        (shape.batch // 4, SamplingParams(), ""),
        (shape.batch, SamplingParams(), ""),
        (shape.batch, SAMPLED, ", top-p"),
    ]:
        with driver.decoding(sequences, shape.context_tokens, sampling):
            step_s = driver.step_s(shape.steps)
            read_rate = shape.decode_elements(sequences) * dtype.itemsize / step_s
            share = f"{read_rate / (2 * copy_rate):.0%} of the bandwidth"
            if device.type == "cuda":
                share += f"; busy {driver.busy_share(shape.steps // 2):.0%}"
        figure = f"{step_s * 1e3:.2f} ms, {sequences / step_s:,.0f} tokens/s"
        yield f"Decode, batch {sequences}{label}", figure, share

    for length in tokens // 32, tokens, 8 * tokens:
        time_s = driver.first_token_s(length)
        share = f"{shape.prefill_flops(length) / time_s / matrix_rate:.0%} of the matrix rate"
        yield f"First token of {length:,}", f"{time_s * 1e3:,.1f} ms", share

    small = config.model_copy(update={"kv_cache_tokens": tokens})
    with child(serve_prefills, small) as worker:
        address = worker.recv()
        local_s, split_s = (driver.first_token_s(tokens // 4, on) for on in (None, address))
        assert driver.engine.status.kv_bytes_received
    share = f"{split_s / local_s - 1:+.0%} on {local_s * 1e3:.1f} ms unsplit"
    yield f"First token of {tokens // 4:,}, split", f"{split_s * 1e3:.1f} ms", share
    driver.close()

    size = config.block_size
    ours, bare = write_bytes_per_s(device, tokens // size, size * token_bytes)
    share = f"{ours / bare:.0%} of bare NIXL, {ours / copy_rate:.0%} of a copy"
    yield f"Transfer of {tokens:,} tokens", f"{ours / 1e9:,.1f} GB/s", share


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "llama-3.1-8b" if torch.cuda.is_available() else "tiny"
    parser.add_argument("--shape", choices=SHAPES, default=default)
    shape = SHAPES[parser.parse_args().shape]
    with tempfile.TemporaryDirectory() as folder:
        shape.save_config(Path(folder))
        room = max(2 * shape.batch * shape.context_tokens, 9 * shape.prefill_tokens)
        settings = {"model": folder, "random_weights": True, "kv_cache_tokens": room}
        config = WorkerConfig.model_validate(settings)
        print("| Measure | Figure | Share |\n|---|---|---|")
        for row in measure(shape, config):
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
