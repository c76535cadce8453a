"""Tests that rerunning an interrupted command gives the same result as an uninterrupted run."""

import errno
import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gswap_core import progress
from gswap_core.jobs.identity import Source, give_identity
from gswap_core.jobs.train import train
from gswap_core.networks.store import ModelPaths
from gswap_core.presets import PRESETS
from gswap_core.shot import checkpoints, open_shot
from gswap_core.utils import atomic_write
from gswap_core.utils.serialization import hash_record

SMOKE_PRESET = PRESETS["smoke"]


class InterruptingListener(progress.Listener):
    """A listener that raises KeyboardInterrupt at step `done` of a task of `total` steps, if a checkpoint exists."""

    def __init__(self, directory, done=None, total=None):
        self.directory, self.interrupt_progress, self.messages = directory, (done, total), []

    def progress(self, task, done, total):
        if (done, total) == self.interrupt_progress and list(self.directory.glob("checkpoint.*")):
            raise KeyboardInterrupt

    def note(self, text):
        self.messages.append(text)


@pytest.fixture(autouse=True)
def per_step_checkpoints(monkeypatch):
    monkeypatch.setattr(checkpoints._FileCheckpointStore, "is_save_due", lambda _: True)


def interrupt_and_resume_job(shot_copy, run_job, done, total, modify_checkpoint=lambda file: None):
    with open_shot(shot_copy.directory) as shot:
        with pytest.raises(KeyboardInterrupt), progress.listening(InterruptingListener(shot.directory, done, total)):
            run_job(shot)
        for file in shot.directory.glob("checkpoint.*"):
            modify_checkpoint(file)
        with progress.listening(listener := InterruptingListener(shot.directory)):
            run_job(shot)
    assert not list(shot_copy.directory.glob("checkpoint.*"))
    return shot, [message for message in listener.messages if "resuming" in message]


@pytest.mark.parametrize("is_corrupt", [False, True])
def test_resumed_training_is_bit_identical(shot_copy, is_corrupt):
    with open_shot(shot_copy.directory) as shot:
        expected_digest = hash_record(shot.avatar())
    (shot_copy.directory / "avatar.npz").unlink()
    # Step 17 is after the first densification, so the Gaussian count has changed.
    shot, resume_messages = interrupt_and_resume_job(
        shot_copy,
        lambda shot: train(shot, SMOKE_PRESET.avatar),
        17,
        SMOKE_PRESET.avatar.steps,
        lambda file: is_corrupt and file.write_bytes(file.read_bytes()[:5000]),
    )
    assert ["step 17" in message for message in resume_messages] == ([] if is_corrupt else [True])
    assert hash_record(shot.avatar()) == expected_digest


def test_resumed_identity_transfer_is_bit_identical(shot_copy):
    with open_shot(shot_copy.directory) as shot:
        expected_digest = hash_record(shot.swapped())
    (shot_copy.directory / "swapped.npz").unlink()
    source = Source.read([shot_copy.photo], shot_copy.consent, ModelPaths())
    shot, resume_messages = interrupt_and_resume_job(
        shot_copy, lambda shot: give_identity(shot, source, SMOKE_PRESET.identity), 1, SMOKE_PRESET.identity.steps
    )
    assert resume_messages
    assert hash_record(shot.swapped()) == expected_digest


def test_checkpoint_with_different_settings_is_ignored(shot_copy, run_gswap):
    (shot_copy.directory / "avatar.npz").unlink()
    with open_shot(shot_copy.directory) as shot, pytest.raises(KeyboardInterrupt):  # noqa: SIM117
        with progress.listening(InterruptingListener(shot.directory, 2, SMOKE_PRESET.avatar.steps)):
            train(shot, SMOKE_PRESET.avatar)
    assert not run_gswap("train", shot_copy.directory, "--steps", 3).get_messages("note")
    assert not list(shot_copy.directory.glob("checkpoint.*"))


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize("termination", ["SIGKILL", "SIGTERM", "supervisor"])
def test_terminated_composite_writes_no_frames_and_rerun_removes_partial_files(
    shot_copy, run_gswap, read_images, termination
):
    out = shot_copy.root / "new" / "####.png"
    command = ["composite", str(shot_copy.directory), "--out", str(out)]
    arguments, pipe = [sys.executable, "-m", "gswap_core", *command, "--supervised"], subprocess.PIPE
    with subprocess.Popen(arguments, stdin=pipe, stdout=pipe) as process:
        assert any(json.loads(line).get("task") == "Compositing" for line in process.stdout)
        process.stdin.close() if termination == "supervisor" else process.send_signal(getattr(signal, termination))
        assert process.wait() == (-signal.SIGKILL if termination == "SIGKILL" else 130)
    assert [file.name[:9] for file in out.parent.iterdir()] == ([".partial-"] if termination == "SIGKILL" else [])
    if termination == "SIGKILL":
        run_gswap(*command)
        assert len(list(out.parent.iterdir())) == 8
        assert np.array_equal(read_images(out), read_images(shot_copy.output_pattern))


def test_frames_committed_before_interrupt_do_not_require_overwrite(shot_copy, run_gswap, monkeypatch):
    command = ("composite", shot_copy.directory, "--out", shot_copy.root / "new" / "#.png", "--frames", "0-2")
    original_replace = Path.replace

    def interrupt_at_second_frame(self, target):
        if target.name == "1.png":
            raise KeyboardInterrupt
        return original_replace(self, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", interrupt_at_second_frame)
        assert run_gswap(*command, check=False).status == 130
    assert "Compositing" in run_gswap(*command, "--skip-finished").task_names
    assert not run_gswap(*command, "--skip-finished").task_names


def test_disk_full_error_names_file_and_leaves_no_partial_step(shot_copy, run_gswap, monkeypatch):
    def raise_disk_full(file, **_):
        Path(file).write_bytes(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(np, "savez_compressed", raise_disk_full)
        run_gswap("train", shot_copy.directory, "--steps", 2, check=False).assert_error("avatar.npz", "No space")
    assert not list(shot_copy.directory.glob(".partial-*"))
    with open_shot(shot_copy.directory) as shot:
        assert not shot.is_up_to_date("avatar")
    assert "resuming from step 2" in run_gswap("train", shot_copy.directory, "--steps", 2).get_messages("note")[0]


def test_atomic_write_retries_after_permission_error(tmp_path, monkeypatch):
    original_replace, pending_errors = Path.replace, [PermissionError(errno.EACCES, "Access is denied")]

    def replace_with_transient_error(self, target):
        if pending_errors:
            raise pending_errors.pop()
        return original_replace(self, target)

    monkeypatch.setattr(Path, "replace", replace_with_transient_error)
    monkeypatch.setattr(atomic_write, "_RETRY_DELAYS_SECONDS", (0,))
    with atomic_write.write_atomically(tmp_path / "shot.json") as temporary_path:
        temporary_path.write_text("new")
    assert (tmp_path / "shot.json").read_text() == "new"


def test_supervised_job_detaches_stdin_and_terminates_when_sigint_is_ignored():
    code = """
import signal, sys, time
from gswap_core.cli import signals
signal.signal(signal.SIGINT, signal.SIG_IGN)
signals.install_signal_handlers()
signals.start_supervisor_watchdog()
try:
    print(repr(sys.stdin.read()), flush=True)
    while True:
        time.sleep(0.01)
except KeyboardInterrupt:
    print("cleaned up")
"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().strip() == b"''"
        assert process.communicate()[0].strip() == b"cleaned up"
