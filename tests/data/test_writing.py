"""Output appears whole, and an interruption never leaves less than there was."""

import os
import signal
import threading
from pathlib import Path

import pytest

from lidarverse_data import folders
from lidarverse_data.errors import InputError


def test_ctrl_c_while_files_are_swapped_leaves_all_the_new_ones(tmp_path, monkeypatch):
    for name in "abc":
        (tmp_path / name).write_text("old")
    unlink = Path.unlink

    def interrupted(path):
        unlink(path)
        monkeypatch.undo()
        threading.Event().wait(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        threading.Event().wait(0.05)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with pytest.raises(KeyboardInterrupt), folders.replacing(tmp_path, ["?"]) as scratch:
        for name in "abd":
            (scratch / name).write_text("new")
        monkeypatch.setattr(Path, "unlink", interrupted)
    signal.signal(signal.SIGINT, before)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys("abd", "new")


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    (file := tmp_path / "run.json").write_text("old")
    with pytest.raises(OSError, match="full"), folders.whole_file(file) as partial:
        partial.write_text("half")
        raise OSError("full")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"run.json": "old"}


def test_a_read_only_folder_is_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: path != tmp_path)  # permissions do not bind root
    with pytest.raises(InputError, match="read-only"), folders.sole_writer(tmp_path / "new/out"):
        pytest.fail("the work began")
