"""The command line of `baton serve`, in every form that `vllm serve` takes.

It is only cut into names and values here. `parse_config` judges them, as it does a file's keys.
"""

import argparse
import os
import re
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cluster.cli.common.flags import add_flag, flag_of
from cluster.config.files import read_config_file
from cluster.config.settings import SPELLINGS, Config
from cluster.config.vllm.rules import Takes
from cluster.config.vllm.table import SHORT_FLAGS
from workers.config.errors import StartupError

_LIST_METAVARS = {"api_key": "KEY", "served_model_name": "NAME", "lora_modules": "NAME=PATH"}
_EPILOG = (
    "Of several values for one setting, however they are spelt, the last wins."
    " A count of tokens may be written as 32k (32,000) or 32K (32,768), and a JSON object key by"
    " key, as in --hf-overrides.rope_theta 1e6. The flags of `vllm serve` are understood too, such"
    " as -tp and --speculative-config: each works, is ignored with a notice, or is refused with"
    " what to do instead. See docs/migrating.md."
)


class _Flag(NamedTuple):
    """A flag as a config file's key and value."""

    key: str
    value: Any


def add_serve_help(parser: argparse.ArgumentParser) -> None:
    """Describe Baton's own flags. vLLM's several hundred would bury them."""
    parser.usage, parser.epilog = "baton serve MODEL [flags]", _EPILOG
    parser.add_argument("--config", metavar="FILE.yaml", help="settings; flags win")
    for name, field in Config.model_fields.items():
        if name == "model":
            parser.add_argument(name, nargs="?", metavar="MODEL", help=field.description)
        elif metavar := _LIST_METAVARS.get(name):
            parser.add_argument(flag_of(name), nargs="+", metavar=metavar, help=field.description)
        else:
            add_flag(parser, name, field)


def read_serve_flags(words: Sequence[str]) -> list[Mapping[Any, Any]]:
    """Return the layers for `parse_config`: the config file, and then each flag in its order."""
    flags = _split(deque(words))
    paths = [flag.value for flag in flags if flag.key == "config"]
    written = read_config_file(Path(paths[-1])) if paths else {}
    if not any(flag.key == "model" for flag in flags):
        flags += _model_after_a_list(flags, is_needed=written.get("model") is None)
    return [written, *({flag.key: flag.value} for flag in flags if flag.key != "config")]


def _split(words: deque[str]) -> list[_Flag]:
    flags: list[_Flag] = []
    has_positional = False
    while words:
        word = words.popleft()
        if word == "--":  # it ends a list
            continue
        if _is_flag(word):
            flags.append(_read_flag(word, words, after=flags[-1].key if flags else ""))
        elif has_positional:  # the word is not shown, since it may be a key
            after = "MODEL" if flags[-1].key == "model" else flag_of(flags[-1].key)
            raise StartupError(f"there is a word too many after {after}")
        else:
            flags.append(_Flag("model", word))
            has_positional = True
    return flags


def _is_flag(word: str) -> bool:
    """False for a negative number, and for text such as a template."""
    return re.match(r"--?[A-Za-z][\w.+-]*(=|$)|--$", word) is not None


def _read_flag(word: str, rest: deque[str], after: str) -> _Flag:
    """Read one flag, and take its values from `rest`."""
    word = re.sub(r"^-O(?=\w)", "-O=", word)  # as in -O3
    spelled, equals, attached = word.partition("=")
    flag, dot, path = spelled.partition(".")
    name = _name_of(flag)
    takes = Takes.ONE if name == "config" else SPELLINGS.takes.get(name)
    if takes is None:
        raise _unknown(flag, after)
    key = name + dot + path
    if equals:
        return _Flag(key, attached)
    if takes is Takes.NOTHING:  # older versions of vLLM took a word after some switches
        has_word = bool(rest) and rest[0].lower() in ("true", "false")
        return _Flag(key, rest.popleft() if has_word else True)
    values: list[str] = []
    while rest and not _is_flag(rest[0]) and (takes is Takes.MANY or not values):
        values.append(rest.popleft())
    if not values:
        raise StartupError(f"{spelled} needs a value")
    return _Flag(key, values if takes is Takes.MANY else values[0])


def _name_of(flag: str) -> str:
    if not flag.startswith("--"):
        return SHORT_FLAGS.get(flag, "")
    name = flag[2:].replace("-", "_")
    return name if name == "config" else SPELLINGS.completed(name)


def _unknown(flag: str, after: str) -> StartupError:
    nearest = SPELLINGS.nearest(flag.lstrip("-").replace("-", "_"))
    if after == "api_key" and not nearest:
        return StartupError(
            "what follows --api-key is no flag, and a key there cannot start with -"
        )
    hint = f"; did you mean {flag_of(nearest)}?" if nearest else ""
    return StartupError(f"unrecognized arguments: {flag}{hint}")


def _model_after_a_list(flags: list[_Flag], is_needed: bool) -> list[_Flag]:
    """Take MODEL back from a list that it follows, as in `--api-key KEY MODEL`.

    A last key that may or may not be MODEL is refused. As a key anyone could guess it, and as a
    model it would be shown, and sent to the hub.
    """
    lists = [flag for flag in flags if isinstance(flag.value, list) and len(flag.value) > 1]
    likely = [flag for flag in lists if _looks_like_a_model(flag.value[-1])]
    among_keys = [flag for flag in likely if flag.key == "api_key"]
    if is_needed:
        is_unclear = not among_keys and len(lists) > 1 and any(f.key == "api_key" for f in lists)
    else:
        is_unclear = bool(among_keys)
    if is_unclear:
        raise StartupError(
            "the last word after --api-key may be a key or MODEL; put MODEL before the flag"
        )
    candidates = among_keys or likely or lists
    return [_Flag("model", candidates[-1].value.pop())] if is_needed and candidates else []


def _looks_like_a_model(word: str) -> bool:
    return bool(re.fullmatch(r"[\w.-]+/[\w.-]+", word)) or os.path.isdir(os.path.expanduser(word))
