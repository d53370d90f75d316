"""The `baton` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cluster.cli.bench.settings import Settings
from cluster.cli.common.flags import Parser, add_flag
from cluster.cli.doctor.command import doctor
from cluster.cli.serve_flags import add_serve_help, read_serve_flags
from cluster.cli.simulate.command import simulate
from cluster.cli.simulate.scenario import Scenario
from cluster.cli.simulate.timing import Timing
from cluster.config.api_keys import API_KEY_VARIABLE, read_api_keys
from cluster.config.settings import Config, parse_config
from cluster.serve.embedded import confine_ray
from cluster.serve.preflight import preparing
from cluster.serve.signals import stop_on_signals
from workers.config.errors import StartupError

LOCAL_URL = "http://127.0.0.1:8000"

_SIMULATE_NOTES = (
    "A step takes --step-ms, plus --token-us and --pair-ns for its prompts, and --stream-us and"
    " --context-ns for its streams. The router is not told these, and learns them from the workers."
    " A trace is UTF-8, with rows in any order. A request's max_tokens is its answer's true length."
)
_BENCH_NOTES = (
    "One short, uncounted request first checks the settings. No redirect or HTTP proxy is used."
    " The kinds of error are an HTTP status such as 'status 429', 'connection', 'timeout', 'error"
    " event', 'ended early' (no finish reason), 'wrong length' and 'malformed'. The report is"
    " printed even after errors or Ctrl-C. Chat goes to /v1/chat/completions, and other prompts to"
    " /v1/completions."
)
_STATUS_NOTES = (
    "Totals and percentiles run from each ingress's start, and percentiles are estimated from"
    " histogram buckets. A link's path is unknown before its first write of 4 KiB or more, and"
    " where the kernel does not count."
)
_DOCTOR_NOTES = (
    "Run this on a worker's machine or in its pod, with the worker's environment. It checks the"
    " GPU, FlashInfer's build tools, the Triton and CPU kernels, NIXL, shared memory, RDMA and the"
    " UCX settings, and times a local KV write. Each check may take 120 s."
)


def main() -> None:
    stop_on_signals()
    try:
        if _is_serving(sys.argv[1:]):
            _serve(read_arguments(sys.argv[1:]))
            return
        if sys.argv[1:2] == ["run-batch"]:  # it has its own parser, and passes the rest to serve's
            from cluster.cli.run_batch.command import run_batch  # which imports aiohttp

            sys.exit(run_batch(sys.argv[2:], read_arguments, _serve))
        flags = vars(_parser().parse_args(sys.argv[1:]))
        command = flags.pop("command")
        if command == "simulate":
            _simulate(flags)
        elif command == "bench":
            _bench(flags)
        elif command == "status":
            _status(flags)
        elif command == "doctor":
            _doctor(flags)
    except StartupError as error:
        sys.exit(f"baton: error: {error}")
    except KeyboardInterrupt:
        print("Stopped", flush=True)


def read_arguments(argv: Sequence[str]) -> Config:
    """The settings of a command line that begins with `serve`."""
    config = parse_config(*read_serve_flags(argv[1:]))
    return config.model_copy(update={"api_key": config.api_key or read_api_keys()})


def _is_serving(argv: Sequence[str]) -> bool:
    """True for `baton serve`, unless it asks for help, which is all that argparse does for it."""
    wants_help = any(word.partition("=")[0] in ("-h", "--help") for word in argv)
    return bool(argv) and argv[0] == "serve" and not wants_help


def _simulate(flags: dict[str, Any]) -> None:
    try:
        simulate(**flags)
    except KeyboardInterrupt:
        raise StartupError("stopped before the replay ended") from None


def _bench(flags: dict[str, Any]) -> None:
    try:
        from cluster.cli.bench.command import bench  # the other commands need not wait for aiohttp

        status = bench(**flags)
    except KeyboardInterrupt:
        raise StartupError("stopped before the report was complete") from None
    if status:
        sys.exit(status)


def _status(flags: dict[str, Any]) -> None:
    from cluster.cli.status.command import status  # the other commands need not wait for aiohttp

    status(**flags)


def _doctor(flags: dict[str, Any]) -> None:
    try:
        status = doctor(**flags)
    except KeyboardInterrupt:
        raise StartupError("stopped before the checks ended") from None
    if status:
        sys.exit(status)


def _serve(config: Config) -> None:
    from cluster.serve.ports import reserve_port  # the other commands need not wait for uvicorn

    with reserve_port(config.host, config.port):
        if "host" not in config.model_fields_set:  # vLLM's default is every interface
            print("Only this machine can connect; --host 0.0.0.0 lets others", flush=True)
        _prepare_and_launch(config)


def _prepare_and_launch(config: Config) -> None:
    print(f"Preparing {config.model}", flush=True)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # it would hold a load's progress back until later
    if not config.address:
        confine_ray()
    with preparing(config) as wait:
        from cluster.cli.serve import launch  # imports Ray, so it must come after

        prepared = wait()
    launch(prepared)


def _parser() -> argparse.ArgumentParser:
    parser = Parser(prog="baton", description="Serve language models, prefill and decode apart.")
    parser.add_argument("--version", action="version", version=version("baton-serve"))
    commands = parser.add_subparsers(dest="command", required=True)
    options: dict[str, Any] = {"argument_default": argparse.SUPPRESS, "allow_abbrev": False}

    add_serve_help(commands.add_parser("serve", help="serve a model", **options))

    commands.add_parser("run-batch", help="answer a batch file in OpenAI's format")

    replay = commands.add_parser(
        "simulate", help="replay a trace on modelled workers", epilog=_SIMULATE_NOTES, **options
    )
    add = replay.add_argument
    add("trace", type=Path, metavar="TRACE", help="Mooncake's JSON lines, or Azure's CSV")
    add("--search", action="store_true", help="try each ratio of --prefill plus --decode workers")
    _add_report_flags(replay)
    for name, field in (Scenario.model_fields | Timing.model_fields).items():
        if name != "timing":
            add_flag(replay, name, field)

    bench = commands.add_parser(
        "bench", help="measure an OpenAI-compatible server", epilog=_BENCH_NOTES, **options
    )
    bench.add_argument("url", metavar="URL", help="such as http://127.0.0.1:8000")
    bench.add_argument("--api-key", metavar="KEY", help=f"by default ${API_KEY_VARIABLE}")
    _add_report_flags(bench)
    for name, field in Settings.model_fields.items():
        add_flag(bench, name, field)

    add = commands.add_parser(
        "status", help="show a running Baton server", epilog=_STATUS_NOTES, **options
    ).add_argument
    add("url", nargs="?", default=LOCAL_URL, metavar="URL", help=f"by default {LOCAL_URL}")
    add("--api-key", metavar="KEY", help=f"by default ${API_KEY_VARIABLE}")
    add("--json", action="store_true", dest="as_json", help="print all of /status, on one line")
    add("--watch", action="store_true", help="keep it up to date, until Ctrl-C")

    add = commands.add_parser(
        "doctor", help="check this machine", epilog=_DOCTOR_NOTES, **options
    ).add_argument
    add("--json", action="store_true", dest="as_json", help="print the findings as JSON")
    return parser


def _add_report_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", dest="as_json", help="print the figures as JSON")
    add("--plot", type=Path, metavar="FILE", help="draw them, in a .png, .svg or .pdf")
