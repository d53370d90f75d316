import pytest

from tests.support.models import byte_tokenizer
from tests.support.scripted_api import served_model


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    """A model's folder with no weights, whose tokenizer has one token for each byte."""
    folder = tmp_path_factory.mktemp("tokenizer")
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def model(tokenizer_folder):
    return served_model(tokenizer_folder)


@pytest.fixture(scope="session")
def agent_model(tokenizer_folder):
    """A model that reasons and calls tools in Qwen's forms."""
    return served_model(tokenizer_folder, tool_call_parser="hermes", reasoning_parser="qwen3")
