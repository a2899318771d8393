import ctypes
import fcntl
import os
import sys
from types import SimpleNamespace

import psutil
import pytest

from engine.system.folders import flush, flush_to_drive
from engine.system.host import memory_bytes

RAM = psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"memory.max": "1000\n"}, 1000),
        ("0::/", {"memory.max": "max\n"}, RAM),
        ("0::/slurm/job/step", {"slurm/job/memory.max": "1000", "slurm/job/step/memory.max": "2000"}, 1000),
        ("5:cpu,cpuacct:/a\n4:memory:/docker/1f\n0::/", {"memory/memory.limit_in_bytes": "1000"}, 1000),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": "9223372036854771712"}, RAM),
        (None, {}, RAM),
    ],
)
def test_memory_is_the_tightest_limit(tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": groups}
    for name, text in files.items():
        if text:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
    assert memory_bytes(tmp_path) == expected


def test_a_flush_reaches_the_drive_where_fsync_would_not(monkeypatch):
    calls = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda *arguments: calls.append(arguments))
    monkeypatch.setattr(os, "fsync", calls.append)
    flush_to_drive(7)
    assert calls == [(7, 51)]


@pytest.mark.skipif(sys.platform != "linux", reason="needs sync_file_range")
def test_a_large_file_reaches_the_disk_in_pieces_before_its_flush(tmp_path, monkeypatch):
    calls, real = [], ctypes.CDLL(None).sync_file_range

    def write_back(descriptor, start, size, flags):
        calls.append((start.value >> 20, size.value >> 20, real(descriptor, start, size, flags)))

    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(sync_file_range=write_back))
    monkeypatch.setattr(os, "fsync", lambda _: calls.append("fsync"))
    (tmp_path / "weights").write_bytes(bytes(33 << 20))
    flush(tmp_path / "weights")
    assert calls == [(0, 16, 0), (16, 16, 0), (32, 16, 0), "fsync"]
