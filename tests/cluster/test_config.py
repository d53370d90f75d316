from pathlib import Path

import pytest

from cluster.cli import read_arguments
from cluster.config import parse_config
from cluster.serve.resources import allot
from workers.errors import StartupError

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))
CLEAN = "model: m\nmax_model_len: 99\nrandom_weights: true\n"
ADAPTIVE = "adaptive_roles: true\nttft_target_s: 1\ntbt_target_s: 0.05\n"
DRAFT = "draft_model: d\n"


def from_file(tmp_path, content, *flags):
    (tmp_path / "c.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_arguments(["serve", "--config", str(tmp_path / "c.yaml"), *flags])


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.name)
def test_every_shipped_config_loads(path):
    assert "/" in read_arguments(["serve", "--config", str(path)]).model


def test_flags_win_and_the_last_of_a_repeated_flag_wins(tmp_path):
    flags = ["other", "--max-model-len", "5", "--max-model-len", "7", "--no-random-weights"]
    config = from_file(tmp_path, CLEAN + "decode: 3", *flags)
    assert config == parse_config({"model": "other", "max_model_len": 7, "decode": 3})


def test_the_draft_settings_reach_the_workers(tmp_path):
    flags = ["--draft-tokens", "16", "--draft-kv-cache-tokens", "64"]
    worker = from_file(tmp_path, CLEAN + DRAFT, *flags).worker
    assert (worker.draft_model, worker.draft_tokens, worker.draft_kv_cache_tokens) == ("d", 16, 64)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("_", "-"),
        CLEAN + "port:\n",
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_result(tmp_path, content):
    assert from_file(tmp_path, content) == from_file(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("model: m\nprefil: 2", [], "unknown setting 'prefil'; did you mean 'prefill'"),
        ("model: m\ndecode: yes", [], "decode cannot be true"),
        ("model: [", [], r"c\.yaml.*line 1"),
        ("port: 2020-13-45", [], "cannot read"),
        ("- model", [], "key: value"),
        ("", [], "no model"),
        (CLEAN, ["--decode", "0"], "decode is '0'"),
        (CLEAN, ["--dtype", "int4"], "dtype is 'int4'.*bfloat16"),
        (CLEAN, ["--port", "eighty"], "port is 'eighty'"),
        (CLEAN, ["--host-cache-gib", "-1"], "host_cache_gib is '-1'"),
        (CLEAN, ["--adaptive-roles", "--ttft-target-s", "1"], "needs both"),
        (CLEAN, ["--tbt-target-s", "1"], "nothing without adaptive_roles"),
        (CLEAN + ADAPTIVE, ["--prefill", "0"], "at least two workers"),
        (CLEAN + ADAPTIVE, ["--disaggregate", "never"], "disaggregate is never"),
        (CLEAN + ADAPTIVE, ["--tbt-target-s", "nan"], "tbt_target_s is 'nan'"),
        (CLEAN, ["--draft-tokens", "3"], "^draft_tokens does nothing without draft_model$"),
        (CLEAN, ["--draft-kv-cache-tokens", "64"], "^draft_kv_cache_tokens does nothing without"),
        (CLEAN, ["--draft-model", ""], "draft_model is ''"),
        (CLEAN + "draft_model: no", [], "draft_model cannot be false"),
        (CLEAN + DRAFT, ["--draft-tokens", "0"], "draft_tokens is '0'.* 1$"),
        (CLEAN + DRAFT, ["--draft-tokens", "17"], "draft_tokens is '17'.* 16$"),
        (CLEAN + DRAFT, ["--draft-kv-cache-tokens", "0"], "draft_kv_cache_tokens is '0'"),
        (CLEAN, ["--nonsense"], "--nonsense"),
        (CLEAN, ["--config", "missing.yaml"], r"missing\.yaml"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(tmp_path, content, flags, message):
    with pytest.raises(StartupError, match=message) as raised:
        from_file(tmp_path, content, *flags)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("workers", "nodes", "cpus", "gpus", "threads"),
    [
        (1, [{"CPU": 8}], 8, 0, 8),
        (3, [{"CPU": 8}], 2, 0, 2),
        (3, [{"CPU": 6}, {"CPU": 6}, {}], 3, 0, 3),
        (5, [{"CPU": 2}], 0.3333, 0, 1),
        (2, [{"CPU": 8, "GPU": 8}], 0, 1, 1),
        (3, [{"CPU": 8, "GPU": 2}], 0, 0.5, 1),
    ],
)
def test_workers_share_only_when_they_outnumber_what_there_is(workers, nodes, cpus, gpus, threads):
    allotment = allot(parse_config({"model": "m", "prefill": workers - 1}), nodes)
    assert (allotment.cpus, allotment.gpus, allotment.share.threads) == (cpus, gpus, threads)
