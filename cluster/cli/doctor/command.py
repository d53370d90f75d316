"""Running the checks, and printing what they find."""

import json
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from cluster.cli.common.server_text import printable
from cluster.cli.doctor.child_process import TIMEOUT_S, run_in_child
from cluster.cli.doctor.finding import Finding

WIDTH, MARGIN = 100, " " * 22


class Check(NamedTuple):
    """One check, which runs in a process of its own."""

    subject: str
    generator: str  # of findings, as `module:name` in this package
    remedy: str  # if it does not reach its end
    arguments: tuple[object, ...] = ()


_TORCH = "See that `python -c 'import torch'` and `nvidia-smi` work; reinstall whichever does not."
_NIXL = (
    "Unset the UCX_ variables and try again. If it still fails, reinstall NIXL and PyTorch with"
    " pip: conda-forge's PyTorch brings a protobuf that crashes NIXL."
)
GPU = Check("GPU", "gpu:check", _TORCH)
FLASHINFER = Check("FlashInfer", "kernels:check_flashinfer", "Reinstall Baton with its cuda extra.")
TRITON = Check("Triton", "kernels:check_triton", _TORCH)
CPU = Check("CPU", "kernels:check_cpu", "Unset CC and try again. If it fails, reinstall PyTorch.")
GPU_TRANSFER = Check("GPU transfer", "transfer:check", _NIXL, ("GPU transfer", True))
CPU_TRANSFER = Check("CPU transfer", "transfer:check", _NIXL, ("CPU transfer", False))


def doctor(as_json: bool = False) -> int:
    """Run the checks, print their findings, and return the exit status."""
    findings = []
    for finding in examine():
        findings.append(finding)
        if not as_json:
            print(_format(finding), flush=True)
    levels = [finding.level for finding in findings]
    if as_json:
        print(json.dumps(msgspec.to_builtins(findings), indent=2))
    elif "fail" in levels:
        print("\nBaton cannot serve here until what failed is mended.")
    else:
        print("\nBaton can serve here" + (", but see the warnings." if "warn" in levels else "."))
    return int("fail" in levels)


def examine() -> Iterator[Finding]:
    gpu_findings = run_check(GPU)
    yield from gpu_findings
    has_gpu = [finding.level for finding in gpu_findings] == ["ok"]
    if has_gpu:
        yield from run_check(FLASHINFER)
        yield from run_check(TRITON)
        yield from run_check(GPU_TRANSFER)
    for check in CPU, CPU_TRANSFER:
        for finding in run_check(check):
            is_only_a_warning = (
                has_gpu and finding.level == "fail"
            )  # its workers will be on the GPUs
            yield msgspec.structs.replace(finding, level="warn") if is_only_a_warning else finding
    yield from run_check(
        Check("Transports", "obstacles:check", "See that /sys is mounted.", (has_gpu,))
    )


def run_check(check: Check, timeout_s: float = TIMEOUT_S) -> list[Finding]:
    subject, generator, remedy, arguments = check
    values, error = run_in_child(f"{__package__}.{generator}", *arguments, timeout_s=timeout_s)
    findings = msgspec.convert(values, list[Finding])
    if error:
        findings.append(Finding("fail", subject, f"The check {error}", remedy))
    return findings


def _format(finding: Finding) -> str:
    label = f"{finding.level:<6}{finding.subject}".ljust(len(MARGIN))
    parts = (label, finding.text), (f"{MARGIN}-> ", finding.remedy)
    return "\n".join(
        line
        for start, text in parts
        for line in textwrap.wrap(
            printable(text),
            WIDTH,
            initial_indent=start,
            subsequent_indent=" " * len(start),
            break_long_words=False,
            break_on_hyphens=False,
        )
    )
