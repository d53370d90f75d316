"""Loads a shape with random weights, measures the device's limits, and runs measures on it."""

import gc
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import torch

from benchmarks.device.bench import Bench
from benchmarks.device.engine import Driver
from benchmarks.device.limits import copy_bytes_per_s, fp8_matrix_flops_per_s, matrix_flops_per_s
from benchmarks.device.measurement import Measurement
from benchmarks.device.measures import Measures
from benchmarks.device.roofline import Limits
from benchmarks.device.shapes import Shape
from benchmarks.device.sizes import Sizes, sizes_for
from workers.backends.base import Backend
from workers.config.errors import StartupError
from workers.config.settings import WorkerConfig

Plan = Callable[[Measures, Sizes], Iterator[Measurement]]


def measure_model(
    bench: Bench, shape: Shape, plan: Plan, kv_cache_tokens: int | None = None
) -> Iterator[Measurement]:
    """Yield the plan's measurements, or one marked as not run if the worker refuses the model."""
    sizes = sizes_for(bench)
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            **shape.save_configs(Path(folder)),
            "random_weights": True,
            "kv_cache_tokens": kv_cache_tokens or sizes.kv_cache_tokens,
            "max_batch_tokens": sizes.prefill_tokens,
        }
        config = WorkerConfig.model_validate(settings)
        try:
            driver = Driver(config)
        except StartupError as error:
            yield Measurement(shape.name, not_run=str(error))
            return
        with closing(driver):
            if shape.is_fp8 and not driver.backend.has_fp8_linear:
                yield Measurement(shape.name, not_run="this device has no FP8 products")
                return
            limits = _measure_limits(driver.backend, shape, sizes) if bench.timed else None
            if limits:
                yield _describe_limits(driver, shape, limits)
            gc.freeze()  # as a worker does, or a full collection would stall one of the timed steps
            try:
                yield from plan(Measures(bench, shape, config, driver, limits), sizes)
            finally:
                gc.unfreeze()


def _measure_limits(backend: Backend, shape: Shape, sizes: Sizes) -> Limits:
    """Measure the device in the memory that the pools have left for the steps."""
    device, side = backend.device, sizes.matrix_side
    limits = Limits(
        2 * copy_bytes_per_s(device, sizes.copy_bytes),
        matrix_flops_per_s(device, backend.dtype, side),
        fp8_matrix_flops_per_s(device, side) if shape.is_fp8 else None,
    )
    torch.cuda.empty_cache()  # the profiler and a second worker allocate outside PyTorch's cache
    return limits


def _describe_limits(driver: Driver, shape: Shape, limits: Limits) -> Measurement:
    info = driver.engine.info
    figures = {"gb_per_s": limits.bytes_per_s / 1e9, "tflop_per_s": limits.flops_per_s / 1e12}
    if limits.fp8_flops_per_s:
        figures["fp8_tflop_per_s"] = limits.fp8_flops_per_s / 1e12
    device = torch.cuda.get_device_name() if info.device == "cuda" else "CPU"
    note = f"{device}, {info.dtype}; {info.kernels}; {driver.kv_cache_tokens:,} tokens of KV"
    return Measurement(f"{shape.name}: the device's limits", figures, note=note)
