"""A model's tokenizer files. Only a folder with no `tokenizer.json` costs a worker `transformers`."""

from pathlib import Path
from typing import Any

from workers.errors import StartupError
from workers.models.files import read_json

TOKENIZER_FILES = ("tokenizer.json", "tekken.json", "tokenizer.model", "vocab.json")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in TOKENIZER_FILES)


def tokenizer_json(folder: Path) -> str:
    """The serialized fast tokenizer. Other formats are converted, which can take seconds."""
    if (path := folder / "tokenizer.json").is_file():
        return path.read_text("utf-8")
    return str(load_tokenizer(folder).backend_tokenizer.to_str())


def load_tokenizer(folder: Path) -> Any:
    """The `transformers` tokenizer, on the `tokenizers` back end, with the folder's template."""
    if not has_tokenizer(folder):
        raise StartupError(f"{folder} has no tokenizer")
    try:
        tokenizer = _from_pretrained(folder)
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
    except Exception as error:  # the Rust library raises a bare Exception
        raise StartupError(f"cannot load the tokenizer in {folder}: {error}") from error
    tokenizer.chat_template = tokenizer.chat_template or processor_template(folder)
    return tokenizer


def processor_template(folder: Path) -> str | None:
    """The template in `chat_template.json`, which `transformers` reads only for a processor."""
    if not (path := folder / "chat_template.json").is_file():
        return None
    if not isinstance(template := read_json(path).get("chat_template"), str):
        raise StartupError(f"{path} has no chat_template")
    return template


def _from_pretrained(folder: Path) -> Any:
    from transformers import AutoTokenizer  # slow to import

    # Mistral's own back end has neither a Jinja template nor a vocabulary that grammars can read.
    return AutoTokenizer.from_pretrained(folder, mistral_format=False)
