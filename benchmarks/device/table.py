"""Measurements as a Markdown table."""

import re
from collections.abc import Iterable

from benchmarks.device.measurement import Kernel, Measurement

HEADER = (
    "| Measure | Figures | Share | Operations a step | Syncs a step | Top kernels | Note |\n"
    "|---|---|---|---|---|---|---|"
)
KERNELS_SHOWN = 3
KERNEL_NAME_LENGTH = 48

_FIGURES = {
    "step_ms": "{:,.2f} ms a step",
    "first_token_ms": "{:,.1f} ms",
    "unsplit_ms": "{:,.1f} ms unsplit",
    "output_tokens_per_s": "{:,.0f} output tokens/s",
    "prompt_tokens_per_s": "{:,.0f} prompt tokens/s",
    "sequences": "{:,.0f} sequences",
    "drafts_per_sequence": "{:.3g} drafts a sequence",
    "gb_per_s": "{:,.1f} GB/s",
    "bare_nixl_gb_per_s": "{:,.1f} GB/s by bare NIXL",
    "tflop_per_s": "{:,.2f} TFLOP/s",
    "fp8_tflop_per_s": "{:,.2f} TFLOP/s in FP8",
}


def markdown_table(measurements: Iterable[Measurement]) -> str:
    return "\n".join([HEADER, *map(markdown_row, measurements)])


def markdown_row(measurement: Measurement) -> str:
    figures = [_FIGURES[name].format(value) for name, value in measurement.figures.items()]
    shares = []
    if measurement.share is not None:
        shares.append(f"{measurement.share:.0%} of the {measurement.limit}")
    if measurement.busy_share is not None:
        shares.append(f"busy {measurement.busy_share:.0%}")
    cells = [
        measurement.name,
        "Not run" if measurement.not_run else ", ".join(figures),
        "; ".join(shares),
        _count(measurement.operations_per_step),
        _count(measurement.syncs_per_step),
        ", ".join(map(_kernel, measurement.top_kernels[:KERNELS_SHOWN])),
        " ".join(filter(None, [measurement.not_run, measurement.note, measurement.trace_error])),
    ]
    one_line_cells = (" ".join(cell.split()).replace("|", r"\|") for cell in cells)
    return f"| {' | '.join(one_line_cells)} |"


def _count(value: float | None) -> str:
    return "" if value is None else f"{round(value, 1):,g}"


def _kernel(kernel: Kernel) -> str:
    """A C++ kernel's name runs to hundreds of characters, of which namespaces say the least."""
    name = re.sub(r"^void |(\(anonymous namespace\)|\w+)::", "", kernel.name)[:KERNEL_NAME_LENGTH]
    if kernel.time_share is None:
        return f"`{name}` x{_count(kernel.runs_per_step)}"
    return f"`{name}` {kernel.time_share:.0%}"
