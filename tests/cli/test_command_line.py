"""Arguments outside Hydra's grammar, and output to a stream that is not UTF-8."""

import io
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from rnn_track.cli.override_quoting import format_text_override, quote_override


def parse_value(argument):
    return OverridesParser.create().parse_override(argument).value()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("données.csv", "données.csv"),
        ("log(1).csv", "log(1).csv"),
        ("log(1)", "log(1)"),
        ("l'essai #2.csv", "l'essai #2.csv"),
        (r"C:\Users\Zoë\log (1).csv", r"C:\Users\Zoë\log (1).csv"),
        ("~/kp=2.csv", "~/kp=2.csv"),
        ("[a]b[c]", "[a]b[c]"),
        ("motor[0]", "motor[0]"),
        ("[motor[0]]", ["motor[0]"]),
        ("[motor[0], 2, T (°C),'a,b]']", ["motor[0]", 2, "T (°C)", "a,b]"]),
        ("{path:é.csv,rows:[1,2]}", {"path": "é.csv", "rows": [1, 2]}),
    ],
)
def test_quoted_override_has_intended_value(value, expected):
    assert parse_value(quote_override(f"data.key={value}")) == expected


@pytest.mark.parametrize(
    "argument", ["--multirun", "a=range(3)", "a=range(x,y)", "a=[1", "a='b", "~a", "a=${b}", "a="]
)
def test_valid_or_ambiguous_argument_is_unchanged(argument):
    assert quote_override(argument) == argument


def test_sweep_elements_are_quoted_separately():
    assert quote_override("data.path=é.csv,b.csv") == "data.path='é.csv',b.csv"


def test_single_quotes_that_cmd_exe_passes_are_removed():
    assert quote_override("'data.input=[u]'") == "data.input=[u]"


@pytest.mark.parametrize("text", ["runs/a", "a,b", "007", "null", "é", r"runs\(1)", "it's"])
def test_text_override_round_trips(text):
    assert parse_value(format_text_override("resume", text)) == text


def test_error_message_contains_corrected_argument(run_command):
    result = run_command("data.path=log(1.csv", name="identify")
    (argument,) = shlex.split(result.err.partition("If the value is text, write ")[2])
    assert result.status == 1 and parse_value(argument) == "log(1.csv"


def test_identify_accepts_unquoted_names_and_prints_to_cp1252(run_command, monkeypatch):
    u = np.random.default_rng(0).standard_normal(200)
    y = np.convolve(u, np.append(0, 0.5 ** np.arange(30)))[:200]
    rows = "".join(f"{row[0]},{row[1]}\n" for row in zip(u, y, strict=True))
    Path("données(1).csv").write_text(f"motor[0],Δθ₁≤温\n{rows}", "utf-8")
    stdout = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    arguments = "data.path=données(1).csv", "data.input=[motor[0]]", "data.output=[Δθ₁≤温]"
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        result = run_command(
            *arguments,
            "model=linear",
            "model.order=1",
            "data.dt=1",
            "figures=false",
            name="identify",
        )
    assert result.status == 0, result.err
    assert r"Deltatheta1<=\u6e29" in stdout.buffer.getvalue().decode("cp1252")
