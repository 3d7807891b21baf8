"""Writing, packing and memory-mapping a trajectory."""

import numpy as np
import pytest

from rnn_track.errors import InputError
from rnn_track.report.trajectory import TrajectoryWriter, open_trajectory

from .signals import TIMES, make_signals, split_into_chunks


def test_trajectory_is_readable_after_each_chunk(tmp_path):
    signals = make_signals(np.sin(TIMES))
    writer = TrajectoryWriter(tmp_path, len(TIMES))
    for chunk in split_into_chunks(signals):
        writer.append_chunk(chunk)
        stored = np.load(tmp_path / "trajectory.partial" / "plant.npy")
        np.testing.assert_array_equal(stored, signals["plant"][chunk["t"][-1] >= TIMES])
    writer.pack_files()
    assert [path.name for path in tmp_path.iterdir()] == ["trajectory.npz"]
    with np.load(tmp_path / "trajectory.npz") as archive:
        for name, signal in signals.items():
            np.testing.assert_array_equal(archive[name], signal)


def test_open_maps_archive_members_with_zip64_headers(tmp_path):
    """`numpy.savez` writes the extra header field that members above 2 GiB have."""
    plant = np.sin(TIMES)[:, None]
    np.savez(tmp_path / "trajectory.npz", format_version=1, t=TIMES, plant=plant)
    np.testing.assert_array_equal(open_trajectory(tmp_path)["plant"], plant)


def test_open_truncates_signals_to_shortest_file(tmp_path):
    signals = make_signals(TIMES)
    TrajectoryWriter(tmp_path, len(TIMES)).append_chunk(signals)
    path = tmp_path / "trajectory.partial" / "plant.npy"
    path.write_bytes(path.read_bytes()[:-20])  # two rows of 16 bytes are now incomplete
    stored = open_trajectory(tmp_path)
    assert {len(signal) for signal in stored.values()} == {len(TIMES) - 2}
    np.testing.assert_array_equal(stored["plant"], signals["plant"][:-2])


def test_writer_rejects_trajectory_larger_than_free_disk_space(tmp_path):
    first_chunk = next(split_into_chunks(make_signals(TIMES)))
    with pytest.raises(InputError, match="GB of disk"):
        TrajectoryWriter(tmp_path, 10**16).append_chunk(first_chunk)
    assert not list(tmp_path.iterdir())
