"""The journal's file: bounded, proof against kills, and written on any mount."""

import logging
import os
import shutil
from itertools import pairwise
from unittest import mock

import pytest

from accel_ckpt.catalog.timeline import Timeline
from accel_ckpt.location import LocalPath
from accel_ckpt.store import journal
from accel_ckpt.store.journal import JOURNAL
from tests.support import mounts


def steps_in(run):
    return [each["step"] for each in journal.read(LocalPath(run))]


@pytest.fixture(params=["disk", *mounts.MOUNTS])
def run(request, tmp_path):
    (folder := tmp_path / "run").mkdir()
    if request.param != "disk":
        mounts.imitate(request.param, lambda path: path.startswith(f"{folder}/"))
    yield folder
    mock.patch.stopall()


def write(run, step):
    journal.write(run, [{"time": step, "event": "save", "step": step}])


def test_a_line_that_is_cut_anywhere_costs_only_itself(tmp_path):
    write(tmp_path, 1), write(tmp_path, 2)
    whole = (tmp_path / JOURNAL).read_bytes()
    for length in range(len(whole) // 2, len(whole) - 1):
        for tail in (b"", b"\0\0\xff"):
            (tmp_path / JOURNAL).write_bytes(whole[:length] + tail)
            write(tmp_path, 3)
            assert steps_in(tmp_path) == [1, 3]


def test_every_mount_takes_every_event_in_few_files(run):
    for step in range(60):
        write(run, step)
        assert len(os.listdir(run)) <= 17
    assert steps_in(run) == list(range(60))


def test_no_kill_while_it_is_shortened_loses_an_event(run, tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "MOST_BYTES", 4000)
    states = []
    for name in ("fsync", "replace", "unlink"):
        real = getattr(os, name)

        def copy_first(*given, real=real, **named):
            states.append((step, shutil.copytree(run, tmp_path / str(len(states)))))
            return real(*given, **named)

        mock.patch.object(os, name, copy_first).start()
    for step in range(40):
        write(run, step), write(run, step), write(run, step)
    assert states
    for step, state in states:
        assert steps_in(state) == list(range(step + 1))


def test_a_long_run_stays_small_and_keeps_its_sums_its_failures_and_the_whole_curve(tmp_path):
    now = 0
    for job, steps in enumerate([range(1, 9001), range(8001, 20_001)]):
        journal.write(tmp_path, [{"time": now, "event": "start", "job": job, "step": steps[0] - 1, "since": now}])
        for first in steps[::100]:
            events = []
            for step in range(first, first + 100):
                now += 1
                common = {"time": now, "job": job, "step": step}
                sums = {"starting": 0, "training": step - steps[0] + 1, "saving": 0, "active": now, "longest_gap": 1}
                events += [common | {"event": "progress"} | sums, common | {"event": "loss", "loss": 1 / step}]
            journal.write(tmp_path, events)
            assert (tmp_path / JOURNAL).stat().st_size <= journal.MOST_BYTES
        journal.write(tmp_path, [{"time": now, "event": "failure", "cause": f"kill {job}"}])
    timeline = Timeline(journal.read(LocalPath(tmp_path)))
    assert os.listdir(tmp_path) == [JOURNAL]
    assert [(s.seconds["training"], s.failures) for s in timeline.starts] == [(9000, ["kill 0"]), (12_000, ["kill 1"])]
    assert timeline.redone_seconds == pytest.approx(1000)
    drawn = [0, *(loss.step for loss in timeline.losses)]
    assert drawn[-1] == 20_000 and max(b - a for a, b in pairwise(drawn)) < 100


def test_a_failure_is_one_warning_and_no_folder_is_made(tmp_path, caplog):
    (tmp_path / "yours").write_text("yours")
    (tmp_path / JOURNAL).symlink_to("yours")
    with caplog.at_level(logging.WARNING, "accel_ckpt"):
        write(tmp_path, 1), write(tmp_path, 2), write(tmp_path / "removed", 1)
    assert [JOURNAL in message for message in caplog.messages] == [True]
    assert (tmp_path / "yours").read_text() == "yours" and not (tmp_path / "removed").exists()
