"""A synchronous writer of TensorBoard event files, over TensorBoard's `RecordWriter`.

TensorBoard's `EventFileWriter`, which torch's `SummaryWriter` uses, writes in a background thread.
On a full disk that thread prints a traceback, and `close` does not raise its error.
"""

import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

_FILE_PREFIX = "events.out.tfevents"
_FILE_PATTERN = re.compile(rf"{_FILE_PREFIX}\.\d+\.\d{{6}}")  # other writers add a host name


class EventFile:
    """A new event file in `directory`. With `replace`, it supersedes this class's earlier files."""

    def __init__(self, directory: Path, replace: bool = False) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        if replace:
            for path in directory.iterdir():
                if _FILE_PATTERN.fullmatch(path.name):
                    os.truncate(path, 0)  # a running TensorBoard never advances past a deleted file
        self._writer = RecordWriter((directory / f"{_FILE_PREFIX}.{time.time():.6f}").open("wb"))
        self._write_event(file_version="brain.Event:2")
        if replace:
            # A running TensorBoard purges what it has read at each START except its first.
            for _ in range(2):
                self._write_event(step=0, session_log=SessionLog(status=SessionLog.START))

    def add_summary(self, summary: Summary, step: int = 0) -> None:
        self._write_event(summary=summary, step=step)

    def add_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        """Write one event with all `scalars`, by tag."""
        values = [Summary.Value(tag=tag, simple_value=float(x)) for tag, x in scalars.items()]
        self.add_summary(Summary(value=values), step)

    def add_image(self, tag: str, png: bytes, step: int) -> None:
        """Write an encoded PNG image unchanged."""
        value = Summary.Value(tag=tag, image=Summary.Image(encoded_image_string=png))
        self.add_summary(Summary(value=[value]), step)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def _write_event(self, **fields: Any) -> None:
        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
