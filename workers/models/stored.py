"""Opening the files of a checkpoint."""

import json
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from workers.errors import StartupError

# For each tensor's name, a function that reads it.
Stored = dict[str, Callable[[], Tensor]]


def open_shards(folder: Path) -> Stored:
    """A whole model, which must be in safetensors."""
    index = folder / "model.safetensors.index.json"
    try:
        shards = {"model.safetensors"}
        if index.is_file():
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
        return {k: v for shard in shards for k, v in _open_safetensors(folder / shard).items()}
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise StartupError(f"cannot read the weights in {folder}: {error}") from error


def open_heads(path: Path) -> Stored:
    """Draft heads, many of which are published only as pickles."""
    try:
        if path.suffix == ".safetensors":
            return _open_safetensors(path)
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {str(name): tensor.detach for name, tensor in tensors.items()}
    except Exception as error:  # a damaged pickle can raise anything
        # PyTorch's own message is a page long, and advises loading the file unsafely.
        raise StartupError(f"cannot read {path}: it is damaged, or not only tensors") from error


def _open_safetensors(path: Path) -> Stored:
    file = safe_open(path, "pt")
    return {name: partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118
