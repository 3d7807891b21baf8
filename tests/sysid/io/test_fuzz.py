"""Fuzz tests: reading a file gives either the table that was written, or a specific error."""

import csv
import io
import re
import zipfile
from datetime import datetime, timedelta
from random import Random

import numpy as np
import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy.io import savemat

from rnn_track.errors import InputError
from rnn_track.sysid.io.logs import read_log

# After gc.freeze, Hypothesis finds no referrer of its random generator, and warns.
pytestmark = pytest.mark.filterwarnings("error", "ignore:It looks like `register_random`")

AMBIGUITY_PATTERN = (
    "may have a decimal|day or the month|may be a sample|may or may not|may be two|may be both"
)
DATE_FORMATS = [
    "%Y-%m-%d %H:%M:%S",
    "%Y-%m-%dT%H:%M:%S.%fZ",
    "%d.%m.%Y %H:%M:%S",
    "%d/%m/%Y %H:%M:%S",
    "%m/%d/%Y %I:%M:%S %p",
    "%m/%d/%y %H:%M:%S",
    "%d-%b-%Y %H:%M:%S",
    "%b %d, %Y %H:%M:%S",
    "%Y%m%d%H%M%S",
    "%H:%M:%S",
]
TITLES = [
    ["Run 7"],
    ["Created 2024-03-11 12:00:00"],
    ["rate", "100"],
    ["Operator", "Ada", "Lab", "B"],
    ["# gain", "1", "2"],
    ["2024-03-11"],
    [],
]
TEXT_CELLS = ["ok", "valve open", "", 'a 5" pipe', "on, then off", "a;b", "two\nlines", "12"]
TOKENS = [*"0159.,;\t \"'-+eE:/#%|\n\n", "time", "pump", "level", "nan", "1e308", "99999999999"]
TOKENS += ["2024-03-11", "12:30:00", "45362.5", "٣", "−", "\r", "\x0c", "\xa0", "now", "Total"]


def configure_hypothesis(count):
    options = {"database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}
    return settings(max_examples=count, derandomize=True, **options)


def make_signal_columns(rng, count):
    """Return two columns as text with a decimal point, in random number formats."""
    columns = []
    for _ in range(2):
        text_format = rng.choice(["{:.0f}", "{:.1f}", "{:.3f}", "{:.4E}", "{:.5g}", "{!r}"])
        scale = 10 ** rng.uniform(-1, 4)
        mean = rng.choice([0, 0, 3])
        columns.append([text_format.format(scale * rng.gauss(mean, 1)) for _ in range(count)])
    return columns


def make_irregular_table(rng, separator, has_decimal_comma):
    """Return rows of cells, the arguments of `read_log` for them, and the expected signals."""
    count = rng.randint(5, 25)
    is_space_separated = separator == " "
    u, y = make_signal_columns(rng, count)
    if rng.random() < 0.3 and not is_space_separated:
        y[rng.randrange(count)] = rng.choice(["", "NaN", "#N/A"])
    expected = [[float(cell or "nan") if cell != "#N/A" else np.nan for cell in c] for c in (u, y)]
    columns = {"pump": u, "level": y}
    options = {"dt": 2}
    if rng.random() < 0.6:
        columns["time"] = [f"{2 * k:.1f}" for k in range(count)]
        options = {"time": "time"}
    columns = {
        name: [cell.replace(".", ",") if has_decimal_comma else cell for cell in cells]
        for name, cells in columns.items()
    }
    if "time" in columns and rng.random() < 0.4:
        start = datetime(2024, rng.randint(1, 12), rng.randint(1, 28), 23, 59, 40)
        text_format = rng.choice(DATE_FORMATS)
        start = start - timedelta(hours=rng.choice([0, 11, 14]))
        columns["time"] = [
            (start + timedelta(seconds=2 * k)).strftime(text_format) for k in range(count)
        ]
    if rng.random() < 0.3:
        columns["note"] = rng.choices(TEXT_CELLS[:2] if is_space_separated else TEXT_CELLS, k=count)
    names = rng.sample(list(columns), len(columns))
    rows = [list(row) for row in zip(*(columns[name] for name in names), strict=True)]

    if rng.random() < 0.3:
        extra = [["ERR"] * len(names), ["# paused"], ["timeout"], [], [""] * len(names)]
        rows.insert(rng.randint(1, count), rng.choice(extra))
    if rng.random() < 0.1:
        rows = [entry for row in rows for entry in (row, [])]
    if has_header := rng.random() < 0.8:
        name_format = rng.choice(
            ["{}", "{}", "{} (V)", " {}", "{} [%]"][: 2 if is_space_separated else 5]
        )
        header = [name_format.format(rng.choice([n, n.upper(), n.title()])) for n in names]
        units = [["V"] * len(names)] * (rng.random() < 0.2)
        titles = rng.sample(TITLES, rng.choice([0, 0, 1, 3]))
        if rng.random() < 0.1:
            rows.insert(rng.randrange(len(rows)), header)
        rows = [*titles, header, *units, *rows, *rng.choice([[], [], [[]], [["End of log"]]])]
    select_by_name = has_header and rng.random() < 0.8
    selectors = {name: name if select_by_name else index for index, name in enumerate(names)}
    options |= {"time": selectors["time"]} if "time" in options else {}
    return rows, {"input": selectors["pump"], "output": selectors["level"], **options}, expected


def assert_log_matches_or_is_ambiguous(path, options, expected):
    try:
        log = read_log(path, **options)
    except InputError as error:
        assert re.search(rf"line \d+.*({AMBIGUITY_PATTERN})", str(error)), error
    else:
        assert (log.dt, len(log.records)) == (2, 1)
        np.testing.assert_allclose([log.u[:, 0], log.y[:, 0]], expected, rtol=1e-14)


def assert_log_is_valid_or_rejected(path, *columns, **options):
    try:
        log = read_log(path, *columns, **options)
    except InputError as error:
        assert path.name in str(error) and len(str(error)) < 3000
        assert not isinstance(error.__cause__, MemoryError | RecursionError)
        assert path.suffix != ".csv" or error.__cause__ is None  # no library reads these
    else:
        assert np.isfinite(log.u).all() and not np.isinf(log.y).any() and 0 < log.dt < np.inf
        assert log.samples <= 20 * log.rows_read + 1000


def make_text_file(rng):
    separator = rng.choice(",,;;\t| ")
    rows, options, expected = make_irregular_table(
        rng, separator, has_decimal_comma=rng.random() < 0.3
    )
    if separator != " " and rng.random() < 0.15:  # as a spreadsheet pads them
        rows = [row + [""] * (5 - len(row)) for row in rows]
    text = io.StringIO()
    quoting = rng.choice([csv.QUOTE_MINIMAL] * 3 + [csv.QUOTE_ALL])
    ending = rng.choice(["\n", "\r\n"])
    csv.writer(text, delimiter=separator, quoting=quoting, lineterminator=ending).writerows(rows)
    return text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig"])), options, expected


def make_workbook_file(rng):
    def parse_cell(cell):
        return float(cell) if re.fullmatch(r"-?\d{1,9}(\.\d*)?([eE][-+]\d+)?", cell) else cell

    rows, options, expected = make_irregular_table(rng, ",", has_decimal_comma=False)
    workbook = openpyxl.Workbook()
    file = io.BytesIO()
    for row in rows:
        workbook.active.append([parse_cell(cell) if cell else None for cell in row])
    workbook.save(file)
    return file.getvalue(), options, expected


def make_array_file(rng, suffix):
    expected = np.array(make_signal_columns(rng, 20), dtype=float)
    columns = {"time": 2 * np.arange(20), "pump": expected[0], "level": expected[1]}
    file = io.BytesIO()
    if suffix == ".npy":
        table = np.array(list(columns.values()), dtype=rng.choice(["<f8", ">f8"]))
        np.save(file, rng.choice([table, table.T]))
        return file.getvalue(), {"time": 0, "input": 1, "output": 2}, expected
    if suffix == ".npz":
        rng.choice([np.savez, np.savez_compressed])(file, **columns)
    elif rng.random() < 0.2:
        savemat(file, columns, format="4")
    else:
        content = rng.choice([columns, {"run": columns, "gain": 2.0, "who": "Ada"}])
        orientation = rng.choice(["row", "column"])
        savemat(file, content, do_compression=rng.random() < 0.5, oned_as=orientation)
    return file.getvalue(), {"time": "time", "input": "pump", "output": "level"}, expected


def make_log_file(rng, suffix):
    writers = {".csv": make_text_file, ".xlsx": make_workbook_file}
    return writers[suffix](rng) if suffix in writers else make_array_file(rng, suffix)


def corrupt_bytes(rng, content):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        offset = rng.randrange(len(content) + 1)
        replacement = rng.choice([rng.randbytes(1), rng.choice(TOKENS).encode(), b"\xff\x7f", b""])
        content[
            offset : offset + rng.choice([0, len(replacement), len(replacement), 9, len(content)])
        ] = replacement
    return bytes(content)


def corrupt_archive_member(rng, content):
    """Keep the archive valid, so that the corruption reaches the parser of its member."""
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(file, "w") as destination:
        corrupt_name = rng.choice([n for n in source.namelist() if "sheet1" in n or ".npy" in n])
        for name in source.namelist():
            destination.writestr(
                name,
                corrupt_bytes(rng, source.read(name))
                if name == corrupt_name
                else source.read(name),
            )
    return file.getvalue()


SUFFIXES = st.sampled_from([".csv"] * 12 + [".xlsx", ".npz", ".npy"])
SEEDS = st.integers(0, 2**32)


@configure_hypothesis(400)
@given(seed=SEEDS, suffix=SUFFIXES)
def test_table_round_trips_in_any_dialect(tmp_path, seed, suffix):
    content, options, expected = make_log_file(Random(seed), suffix)
    (tmp_path / f"log{suffix}").write_bytes(content)
    assert_log_matches_or_is_ambiguous(tmp_path / f"log{suffix}", options, expected)


@configure_hypothesis(400)
@given(seed=SEEDS, suffix=SUFFIXES)
def test_corrupt_file_is_read_or_rejected(tmp_path, seed, suffix):
    rng = Random(seed)
    content, options, _ = make_log_file(rng, suffix)
    corrupts_member = suffix in (".xlsx", ".npz") and rng.random() < 0.7
    content = (corrupt_archive_member if corrupts_member else corrupt_bytes)(rng, content)
    (tmp_path / f"log{suffix}").write_bytes(content)
    assert_log_is_valid_or_rejected(tmp_path / f"log{suffix}", **options)


@pytest.mark.parametrize("seed", range(3))
def test_matlab_file_round_trips_and_corruption_is_handled(tmp_path, seed):
    """There are few cases, since each starts a subprocess."""
    content, options, expected = make_log_file(rng := Random(seed), ".mat")
    (tmp_path / "log.mat").write_bytes(content)
    assert_log_matches_or_is_ambiguous(tmp_path / "log.mat", options, expected)
    (tmp_path / "log.mat").write_bytes(corrupt_bytes(rng, content))
    assert_log_is_valid_or_rejected(tmp_path / "log.mat", **options)


@configure_hypothesis(200)
@given(
    cells=st.lists(st.lists(st.sampled_from(TOKENS), max_size=4).map("".join), max_size=8),
    line_format=st.sampled_from(["{}", "{},1,2", "1,{},2", "{0};{0};{0}", "3 4 {}"]),
    options=st.sampled_from([{"dt": 1}, {"time": 0}, {"dt": 1, "empty_rows": "missing"}]),
)
def test_arbitrary_text_is_read_or_rejected(tmp_path, cells, line_format, options):
    (tmp_path / "log.csv").write_bytes("\n".join(map(line_format.format, cells)).encode())
    assert_log_is_valid_or_rejected(tmp_path / "log.csv", 1, 2, **options)
