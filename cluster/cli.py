"""The `baton` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Literal, NoReturn, get_args, get_origin

from cluster.config import Config, parse_config, read_config_file
from cluster.serve.embedded import confine_ray
from cluster.serve.signals import stop_on_signals
from workers.errors import StartupError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(message)


def main() -> None:
    stop_on_signals()
    try:
        _serve(read_arguments(sys.argv[1:]))
    except StartupError as error:
        sys.exit(f"baton: error: {error}")
    except KeyboardInterrupt:
        print("Stopped", flush=True)


def read_arguments(argv: Sequence[str]) -> Config:
    flags = vars(_parser().parse_args(argv))
    del flags["command"]
    path = flags.pop("config", None)
    return parse_config(read_config_file(path) if path else {}, flags)


def _serve(config: Config) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not config.address:
        confine_ray()
    from cluster.serve.launch import launch  # imports Ray, so it must come after

    launch(config)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="baton", description="Serve language models, prefill and decode apart.")
    parser.add_argument("--version", action="version", version=version("baton-serve"))
    serve = parser.add_subparsers(dest="command", required=True).add_parser(
        "serve", help="serve a model", argument_default=argparse.SUPPRESS, allow_abbrev=False
    )
    serve.add_argument("--config", type=Path, metavar="FILE.yaml", help="settings; flags win")
    # Values stay strings here, so that a flag and a key are checked by the same code.
    for name, field in Config.model_fields.items():
        flag, text = "--" + name.replace("_", "-"), field.description
        if name == "model":
            serve.add_argument(name, nargs="?", metavar="MODEL", help=text)
        elif field.annotation is bool:
            serve.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
        else:
            is_choice = get_origin(field.annotation) is Literal
            choices = (
                "|".join(get_args(field.annotation)) if is_choice else name.split("_")[-1].upper()
            )
            default = "" if field.default is None else f" (default: {field.default})"
            serve.add_argument(flag, metavar=choices, help=f"{text}{default}")
    return parser
