"""`baton simulate`: its flags, the files that it reads, and what it prints."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from cluster.cli import main as cli
from cluster.cli.common.trace import read_trace
from workers.config.errors import StartupError

MOONCAKE = """\
{"timestamp": 500, "input_length": 1300, "output_length": 20, "hash_ids": [0, 1, 2]}
{"timestamp": 2000, "input_length": 700, "output_length": 35, "hash_ids": [0, 3]}
"""
AZURE = """\
TIMESTAMP,ContextTokens,GeneratedTokens
2024-03-05 09:00:01.2500000,1300,20
2024-03-05 09:00:02.7500000,700,35
"""


@pytest.fixture
def trace(tmp_path):
    def write(content):
        (tmp_path / "trace").write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "trace"

    return write


@pytest.fixture
def simulate(trace, monkeypatch, capsys, tmp_path):
    def run(flags):
        monkeypatch.setattr(
            sys, "argv", ["baton", "simulate", str(trace(MOONCAKE)), *flags.split()]
        )
        cli.main()
        return capsys.readouterr().out

    monkeypatch.setattr(cli, "stop_on_signals", lambda: None)
    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.parametrize(
    "content",
    [
        MOONCAKE,
        AZURE,
        "\ufeff" + MOONCAKE.replace("\n", "\r\n\r\n"),
        "\ufeff\n" + AZURE.replace("\n", "\r\n,,\r\n"),
        "\n".join(reversed(MOONCAKE.splitlines())),
        MOONCAKE.replace("_", "-"),
        AZURE.replace("ContextTokens,GeneratedTokens", "context_tokens,generated-tokens"),
        AZURE.replace(",", ";"),
        AZURE.replace(",", "\t").replace("1300", "1300.0").replace("700", "7.00E+02"),
        'generatedtokens, Note, "TIMESTAMP", ContextTokens\n'
        '35,"a, b",2024-03-05T10:00:02.75+01:00,700\n20,,2024-03-05 09:00:01.25,1300',
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(trace, content):
    assert [row[1:4] for row in read_trace(trace(content))] == [(0, 1300, 20), (1.5, 700, 35)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (MOONCAKE + "\n" + MOONCAKE[:30], "line 4: .*truncated"),
        (MOONCAKE.replace(', "hash_ids": [0, 3]', ""), "line 2: .*`hash_ids`"),
        (MOONCAKE.replace("700", "-7"), "line 2: .*input_length"),
        (MOONCAKE.replace("700", "7000"), "line 2: .*needs 14 hash_ids"),
        (MOONCAKE.replace("2000", '"nan"'), "line 2: .*timestamp"),
        (AZURE.replace("1300", "1.300"), "line 2: ContextTokens is '1.300'"),
        (AZURE.replace("1300", "1,300"), "line 2: the header has 3 columns, but this has 4"),
        (AZURE.replace("2024-03-05", "05/03/2024"), "line 2: TIMESTAMP is '05/03"),
        (AZURE.replace("Generated", "Output"), "line 1: .*for GeneratedTokens"),
        (AZURE.encode("utf-16"), "save it as UTF-8"),
        (AZURE.splitlines()[0], "no requests"),
        ("", "no requests"),
    ],
)
def test_a_malformed_trace_is_reported_with_its_line_and_cause(trace, content, message):
    with pytest.raises(StartupError, match=message):
        read_trace(trace(content))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--workers 0", "--workers is '0'"),
        ("--speed nan", "--speed is 'nan'"),
        ("--link-gb-s 0", "--link-gb-s is '0'"),
        ("--policy best", "--policy is 'best'.*'overlap'"),
        ("--workers 2 --decode 1", "takes no --decode"),
        ("--workers 2 --search", "not --workers"),
        ("--adaptive-roles --disaggregate never", "nothing to do"),
        ("--kv-cache-tokens 100", "less than one block"),
        ("--kv-cache-tokens 1024", "1 of 2 .* line 1, needs --kv-cache-tokens 1536"),
        ("--plot out.doc", "end its name with .png"),
        ("--plot nowhere/out.png", "no folder"),
    ],
)
def test_bad_flags_are_explained(simulate, flags, message):
    with pytest.raises(SystemExit, match=message):
        simulate(flags)


def test_a_search_tries_every_ratio_and_reports_the_best(simulate):
    flags = "--prefill 1 --decode 2 --disaggregate always --search --link-gb-s 0.01"
    found = json.loads(simulate(flags + " --json"))
    assert [(r["prefill"], r["met_rate"]) for r in found["ratios"]] == [(0, 1), (1, 0), (2, 0)]
    assert (found["prefill"], found["decode"]) == (0, 3)
    assert simulate(flags).splitlines()[1].endswith("best")


def test_a_plot_is_written_beside_the_report(simulate):
    assert "Role changes" in simulate("--adaptive-roles --plot out.png")
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")


def test_it_prints_only_json_and_loads_nothing_heavy(trace):
    code = (
        "import sys; from cluster.cli.main import main; main(); "
        "assert not {'torch', 'ray', 'transformers', 'matplotlib'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", code, "simulate", trace(MOONCAKE), "--workers", "1", "--json"]
    printed = json.loads(subprocess.check_output(command, cwd=Path(cli.__file__).parents[3]))
    assert printed["hit_rate"] == 512 / 2000
    assert 0 < printed["ttft_mean_s"] < printed["ttft_p99_s"]
