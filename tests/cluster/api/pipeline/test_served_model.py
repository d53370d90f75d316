"""The model's names, chat template and defaults, as the server reads them at its start."""

import json
import shutil

import pytest

from cluster.api.pipeline.served_model import ServedModel
from cluster.cli.main import read_arguments
from cluster.config.settings import parse_config
from workers.config.errors import StartupError

TEMPLATE = "{% for m in messages %}<{{ m.content }}>\n{% endfor %}"


@pytest.mark.parametrize(
    ("flags", "names"), [("m NAMES a b", ["a", "b"]), ("NAMES a m", ["a"]), ("m", ["m"])]
)
def test_names_may_come_before_or_after_the_model(flags, names):
    config = read_arguments(["serve", *flags.replace("NAMES", "--served-model-name").split()])
    assert (config.model, config.model_names) == ("m", names)


def test_a_template_file_as_people_save_it_gives_the_clean_template(tmp_path):
    (path := tmp_path / "t.jinja").write_bytes(TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"))
    assert parse_config({"model": "m", "chat_template": str(path)}).chat_template == TEMPLATE


@pytest.mark.parametrize(
    ("template", "defaults", "message"),
    [
        ("missing.jinja", {}, "neither a template nor its file.*missing.jinja"),
        ("\n{% for %}", {}, "chat_template, line 2"),
        (None, {"top_p": 7}, "generation_config.json: top_p"),
        (None, {"max_new_tokens": "many"}, "generation_config.json: max_new_tokens"),
    ],
)
def test_a_bad_template_or_default_stops_the_start(
    tokenizer_folder, tmp_path, template, defaults, message
):
    folder = shutil.copytree(tokenizer_folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    with pytest.raises(StartupError, match=message):
        ServedModel(parse_config({"model": "m", "chat_template": template}), folder)
