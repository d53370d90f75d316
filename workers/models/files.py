"""Finding a model's files, on disk or on the hub."""

import json
import os
from pathlib import Path
from typing import Any

from workers.errors import StartupError

SMALL_FILES = ["*.json", "*.txt", "*.jinja", "tokenizer.model"]
WEIGHT_FILES = ["*.safetensors"]
OTHER_FORMATS = ["*/*", "consolidated*"]


def local_folder(model: str) -> Path | None:
    path = os.path.expanduser(model)
    return Path(path).resolve() if os.path.isdir(path) else None


def download(model: str, patterns: list[str]) -> Path:
    """The model's folder. From the hub, the files that match are downloaded, with progress."""
    if local := local_folder(model):
        return local
    from huggingface_hub import snapshot_download  # 10 MB that most processes can do without
    from huggingface_hub.errors import HFValidationError

    try:
        folder = snapshot_download(model, allow_patterns=patterns, ignore_patterns=OTHER_FORMATS)
    except HFValidationError as error:
        raise StartupError(f"model {model!r} is neither a folder nor a hub name") from error
    except Exception as error:  # the hub's client passes on those of its HTTP library
        raise StartupError(
            f"model {model!r} is not a folder, and the hub did not give it: {error}"
        ) from error
    return Path(folder).resolve()


def locate(model: str, weights: bool) -> Path:
    folder = download(model, SMALL_FILES + WEIGHT_FILES * weights)
    if not (folder / "config.json").is_file():
        raise StartupError(f"model {model!r} has no config.json")
    if weights and not any(folder.glob(WEIGHT_FILES[0])):
        raise StartupError(f"model {model!r} has no safetensors weights")
    return folder


def locate_first(model: str, names: tuple[str, ...]) -> Path:
    """The first of these files that the model has. The rest are not downloaded."""
    for name in names:
        if (path := download(model, [name]) / name).is_file():
            return path
    raise StartupError(f"model {model!r} has no {' or '.join(names)}")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error
