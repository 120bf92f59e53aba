"""Files appear whole or not at all, and no draft outlives its writer for long."""

import os
import subprocess
import sys

import pytest

from penchant.system.atomic import atomic_write

WRITER = """
import sys, pathlib
from penchant.system.atomic import atomic_write
with atomic_write(pathlib.Path(sys.argv[1])) as draft:
    draft.write_text("half")
    print(flush=True)
    input()
"""


def write(path, text):
    with atomic_write(path) as draft:
        draft.write_text(text)


def test_a_failure_leaves_the_earlier_file_and_nothing_else(tmp_path):
    write(path := tmp_path / "file", "earlier")
    with pytest.raises(TypeError):
        write(path, None)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "earlier")


def test_the_content_is_flushed_before_the_rename_and_the_folder_after(tmp_path, monkeypatch):
    path, flushed = tmp_path / "file", []
    monkeypatch.setattr(os, "fsync", lambda file: flushed.append((os.fstat(file).st_ino, path.exists())))
    write(path, "text")
    assert flushed == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_the_next_write_removes_a_killed_writers_draft_and_no_other(tmp_path):
    (users_own := tmp_path / ".draft-notes").mkdir()
    command = [sys.executable, "-c", WRITER, tmp_path / "theirs"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        write(tmp_path / "ours", "text")
        assert [draft.read_text() for draft in tmp_path.glob(".draft-*/draft")] == ["half"]
        writer.kill()
    write(tmp_path / "ours", "text")
    assert set(tmp_path.iterdir()) == {users_own, tmp_path / "ours"}
