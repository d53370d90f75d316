"""The arguments of `baton run-batch`. Those that it does not know are `baton serve`'s."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, SecretStr

from cluster.cli.common.flags import PartialParser, flag_of, parse_flags
from cluster.config.api_keys import API_KEY_VARIABLE, read_api_keys
from workers.config.errors import StartupError

logger = logging.getLogger(__name__)

CONCURRENCY, TIMEOUT_S, RETRY_TIMEOUT_S = 256, 3600, 60


class Arguments(BaseModel):
    """The command's own flags, and what is left for a server that it starts."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    input_file: Path
    output_file: Path
    url: str | None = None
    url_keys: SecretStr | None = None  # a MODEL's keys are among `serve_arguments`
    concurrency: int = Field(CONCURRENCY, ge=1, le=10_000)
    timeout_s: float = Field(TIMEOUT_S, gt=0, le=1e6)
    retry_timeout_s: float | None = Field(None, gt=0, le=1e6)
    enable_metrics: bool = False
    serve_arguments: list[str] = Field([], repr=False)


def parse_arguments(argv: Sequence[str]) -> Arguments:
    own, left = _parser().parse_known_args(argv)
    flags = vars(own)
    if flags.pop("output_tmp_dir", None):
        logger.warning("--output-tmp-dir is ignored: Baton writes the output in place")
    if "url" in flags:
        flags["url_keys"] = _keys_for_url(flags, left)
    elif left:
        flags["serve_arguments"] = left
    else:
        raise StartupError("name a MODEL to load, or a running server with --url")
    return parse_flags(Arguments, flags)


def _keys_for_url(flags: dict[str, Any], words: list[str]) -> SecretStr | None:
    """Read `--api-key`, the only flag of `baton serve` that a running server has a use for."""
    if flags.get("enable_metrics"):
        raise StartupError(
            "--url names a running server, and not vLLM's host for metrics: drop --url or"
            " --enable-metrics"
        )
    parser = PartialParser(add_help=False, allow_abbrev=False)
    parser.add_argument(*_spellings("api_key"), nargs="+")
    given, left = parser.parse_known_args(words)
    if left:
        first = left[0].partition("=")[0]
        extra = first if first.startswith("--") else "MODEL"  # any other word may be a key
        raise StartupError(f"--url takes no model and no flag of `baton serve`: drop {extra}")
    return read_api_keys(given.api_key)


def _spellings(name: str) -> tuple[str, str]:
    """vLLM takes each flag with dashes or with underscores."""
    return flag_of(name), f"--{name}"


def _local_file(given: str) -> str:
    if given.startswith(("http://", "https://")) or given in ("", "-"):
        raise argparse.ArgumentTypeError("it must be the path of a file on this machine")
    return given


def _parser() -> argparse.ArgumentParser:
    parser = PartialParser(
        prog="baton run-batch",
        usage="%(prog)s -i IN -o OUT [options]"
        " (--url URL [--api-key KEY] | MODEL [flags of baton serve])",
        description="Answer a batch file in OpenAI's format. The same command resumes it.",
        epilog="A MODEL's server listens on a free port of loopback, has a random key unless one"
        " is given, and ends with this command, even a killed one. A line names an adapter"
        " in its model. Of several keys, the first is sent.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    add = parser.add_argument
    file: dict[str, Any] = {"required": True, "type": _local_file}
    add(
        "-i",
        *_spellings("input_file"),
        metavar="IN",
        help="a file or a pipe, with a request on each line",
        **file,
    )
    add(
        "-o",
        *_spellings("output_file"),
        metavar="OUT",
        help="a regular file, which gets a row for each line",
        **file,
    )
    add("--url", help=f"use this running server, whose key is by default ${API_KEY_VARIABLE}")
    add("--concurrency", metavar="N", help=f"requests kept open (default: {CONCURRENCY})")
    add("--timeout-s", metavar="S", help=f"resend a request after this long (default: {TIMEOUT_S})")
    add(
        "--retry-timeout-s",
        metavar="S",
        help=f"stop when the server has failed for this long (default: {RETRY_TIMEOUT_S};"
        " with a MODEL, its --recovery-timeout-s)",
    )
    add(
        *_spellings("enable_metrics"),
        action="store_true",
        help="serve a MODEL's /metrics on --port",
    )
    add(*_spellings("output_tmp_dir"), help=argparse.SUPPRESS)
    return parser
