"""Finding a model's files, on disk or on the hub."""

import os
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HFValidationError

from workers.errors import StartupError

SMALL_FILES = ["*.json", "*.txt", "*.jinja", "tokenizer.model"]
WEIGHT_FILES = ["*.safetensors"]
OTHER_FORMATS = ["*/*", "consolidated*"]


def local_folder(model: str) -> Path | None:
    path = os.path.expanduser(model)
    return Path(path).resolve() if os.path.isdir(path) else None


def locate(model: str, weights: bool) -> Path:
    """The model's folder. A hub model is downloaded first, with progress."""
    folder = local_folder(model)
    if folder is None:
        try:
            patterns = SMALL_FILES + WEIGHT_FILES * weights
            folder = Path(
                huggingface_hub.snapshot_download(
                    model, allow_patterns=patterns, ignore_patterns=OTHER_FORMATS
                )
            )
        except HFValidationError as error:
            raise StartupError(f"model {model!r} is neither a folder nor a hub name") from error
        except Exception as error:  # the hub's client passes on those of its HTTP library
            raise StartupError(
                f"model {model!r} is not a folder, and the hub did not give it: {error}"
            ) from error
    if not (folder / "config.json").is_file():
        raise StartupError(f"model {model!r} has no config.json")
    if weights and not any(folder.glob(WEIGHT_FILES[0])):
        raise StartupError(f"model {model!r} has no safetensors weights")
    return folder.resolve()
