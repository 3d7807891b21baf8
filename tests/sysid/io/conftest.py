"""A fixture that reads a string as a log file."""

import pytest

from rnn_track.sysid import (
    read_log,
)


@pytest.fixture
def read_text(tmp_path):
    def read_log_from_text(text, input="pump", output="level", **options):
        path = tmp_path / "log.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_log(path, input, output, **(options or {"time": "time"}))

    return read_log_from_text
