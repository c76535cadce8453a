import json
import shlex
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
from distributed import LocalCluster
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gswap_core import progress, swap_face
from gswap_core.cli.parser import parse_command
from gswap_core.errors import UserError
from gswap_core.farm.batch_file import read_batch_file
from gswap_core.jobs.batch import plan_batch, run_batch
from gswap_core.options import get_parameters

BATCH_TOML = """
consent = "release 7/A, Zoë"
source = "source.png"
preset = "smoke"
chunk-frames = 3

[[shots]]
plate = "plate/####.png"
shot = "take.shot"
out = "farm/####.png"
"""
INVALID_SHOT_TOML = """
[[shots]]
plate = "absent.mov"
out = "bad.mov"
"""


def write_batch_file(directory, text=BATCH_TOML):
    (directory / "shots.toml").write_text(text, "utf-8")
    return directory / "shots.toml"


def read_entries(path):
    return read_batch_file(path, get_parameters(swap_face))


def read_directory_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


def wait_until(condition):
    deadline = time.monotonic() + 600
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def get_child_arguments(worker):
    with suppress(psutil.Error):
        return {argument for child in psutil.Process(worker.pid).children() for argument in child.cmdline()}
    return set()


def test_chunked_output_is_bit_identical_to_single_run_after_worker_kill(shot_copy):
    output_directory = shot_copy.root / "farm"
    loopback_options = {
        "host": "127.0.0.1",
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0", "dashboard": False},
    }
    with ExitStack() as stack:
        cluster = stack.enter_context(LocalCluster(n_workers=0, dashboard_address=None, **loopback_options))
        worker_command = [
            sys.executable,
            "-m",
            "distributed.cli.dask_worker",
            cluster.scheduler_address,
            "--host=127.0.0.1",
        ]
        worker_command += ["--nthreads=1", "--no-nanny", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        cpu_worker, gpu_worker = (
            stack.enter_context(subprocess.Popen(worker_command + extra_arguments))
            for extra_arguments in ([], ["--resources=GPU=1"])
        )
        stack.callback(cpu_worker.kill)
        stack.callback(gpu_worker.kill)
        cluster.wait_for_workers(2)
        batch_future = ThreadPoolExecutor().submit(
            run_batch, write_batch_file(shot_copy.root), cluster.scheduler_address
        )

        assert wait_until(
            lambda: [worker for worker in (cpu_worker, gpu_worker) if "swap" in get_child_arguments(worker)]
        ) == [gpu_worker]
        wait_until(lambda: list(output_directory.glob(".partial-*-*-*")))
        next(worker for worker in (cpu_worker, gpu_worker) if "composite" in get_child_arguments(worker)).kill()
        assert batch_future.result(600).failures == {}
    assert read_directory_files(output_directory) == read_directory_files(shot_copy.output_pattern.parent)


def test_local_batch_skips_completed_chunks_and_continues_after_failed_shots(shot_copy, run_gswap):
    missing_photo_toml = '[[shots]]\nplate = "plate"\nout = "other.mov"\nsource = "absent.jpg"\n'
    text = (
        BATCH_TOML.replace("farm/", "out/")
        .replace("= 3", "= 4")
        .replace("[[shots]]", f"{INVALID_SHOT_TOML}{missing_photo_toml}[[shots]]")
    )
    first_file, last_file = shot_copy.root / "out" / "0000.png", shot_copy.root / "out" / "0007.png"
    mtime_ns, content = first_file.stat().st_mtime_ns, last_file.read_bytes()
    last_file.unlink()
    result = run_gswap("batch", write_batch_file(shot_copy.root, text), check=False)
    result.assert_error("2 of 3 shots failed: bad.shot, other.shot")
    assert [
        message
        for message in result.get_messages("note")
        if message.startswith("other.shot failed") and "absent.jpg" in message
    ]
    assert (first_file.stat().st_mtime_ns, last_file.read_bytes()) == (mtime_ns, content)


def test_interrupted_local_batch_terminates_subprocesses(tmp_path):
    job_directory, processes = shutil.copytree(Path(__file__).parent / "fixtures" / "format1", tmp_path / "job"), []
    shutil.copyfile(job_directory / "plate" / "0000.png", job_directory / "source.png")

    def find_swap_processes():
        with suppress(psutil.Error):
            return [child for child in psutil.Process().children() if "swap" in child.cmdline()]

    class InterruptingListener(progress.Listener):
        def progress(self, task, done, total):
            processes.extend(wait_until(find_swap_processes))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), progress.listening(InterruptingListener()):
        run_batch(write_batch_file(job_directory, BATCH_TOML + "train_steps = 1000000"))
    assert not any(process.is_running() for process in processes)


@pytest.mark.skipif(sys.platform == "win32", reason="splits lines as a POSIX shell does")
def test_printed_commands_are_shell_quoted_and_executable(shot_copy, run_gswap):
    consent = "--x; $(touch made) 'Zoë' \"7\""
    file = write_batch_file(shot_copy.root, BATCH_TOML.replace('"release 7/A, Zoë"', json.dumps(consent)))
    (output,) = run_gswap("batch", file, "--print-commands").get_messages("note")
    commands = [shlex.split(line)[1:] for line in output.strip().splitlines()]
    assert [arguments[2] for arguments in commands[1:]] == ["--frames=0-2", "--frames=3-5", "--frames=6-7"]
    run_gswap(*commands[0])
    run_gswap(*commands[3])
    assert json.loads((shot_copy.directory / "shot.json").read_bytes())["consent"] == consent
    assert sorted(read_directory_files(shot_copy.root / "farm")) == ["0006.png", "0007.png"]
    assert run_gswap(*commands[3], "--whole-head").task_names == {"Compositing"}


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_message"),
    [
        ("[[shots]]", "[shots]", "[[shots]]"),
        ("plate =", "plates =", "'plates': no such key"),
        ('out = "farm/####.png"', "", "'out' is required"),
        ('"smoke"', '"best"', "'preset'"),
        ("= 3", "= 0", "chunk_frames"),
        ("chunk-frames", "skin-tone", "'skin_tone' is 3.0; expected a value from 0 to 1"),
        ("chunk-frames = 3", "overwrite = true", "'overwrite': no such key"),
        ('"source.png"', "[]", "'source' takes 1 to 32 photos"),
        ('"source.png"', "source.png", "line 3"),
        ('"source.png"', r'"C:\temp\new.png"', "single quotes"),
        ("\n[[shots]]", BATCH_TOML[BATCH_TOML.index("[[") :] + "[[shots]]", "shots 1 and 2 would both write"),
    ],
)
def test_batch_rejects_invalid_file(tmp_path, run_gswap, old_text, new_text, expected_message):
    run_gswap("batch", write_batch_file(tmp_path, BATCH_TOML.replace(old_text, new_text)), check=False).assert_error(
        "shots.toml", expected_message
    )


@pytest.mark.parametrize(("face", "expected_face"), [(2, ["2"]), ([1, 3], ["1", "3"]), ('"me.jpg"', None)])
def test_every_swap_option_round_trips_from_batch_file_to_command(shot_copy, face, expected_face):
    root = shot_copy.root
    options_toml = f"""
        frames = "1-4"
        colorspace = "sRGB - Texture"
        holdout = "roto.mov"
        no-auto-holdout = true
        passes = "passes/#.exr"
        face = {face}
        head = "flame.pkl"
        whole_head = true
        strength = 0
        skin_tone = 0.25
        train_steps = 5
        identity_steps = 0
        device = "cpu"
    """
    (plan,) = plan_batch(write_batch_file(root, BATCH_TOML + options_toml), overwrite=True).plans.values()
    assert parse_command(plan.training_command).keywords == {
        "plate": shot_copy.plate,
        "sources": [shot_copy.photo],
        "consent": shot_copy.consent,
        "output": root / "farm" / "####.png",
        "shot": shot_copy.directory,
        "preset": "smoke",
        "frames": "1-4",
        "colorspace": "sRGB - Texture",
        "holdout": root / "roto.mov",
        "auto_holdout": False,
        "passes": root / "passes" / "#.exr",
        "face": expected_face or [str(root / "me.jpg")],
        "head": root / "flame.pkl",
        "whole_head": True,
        "strength": 0,
        "skin_tone": 0.25,
        "train_steps": 5,
        "identity_steps": 0,
        "device": "cpu",
        "overwrite": True,
        "train_only": True,
    }
    chunks = [parse_command(command).keywords for command in plan.chunk_commands]
    assert [chunk["frames"] for chunk in chunks] == ["1-3", "4-4"]
    assert all(chunk["whole_head"] and chunk["overwrite"] and chunk["passes"] for chunk in chunks)


def test_process_exits_with_complete_output_and_empty_stderr(shot_copy):
    command = [sys.executable, "-m", "gswap_core", "batch", write_batch_file(shot_copy.root), "--print-commands"]
    result = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert (result.returncode, result.stderr, result.stdout.count("--skip-finished")) == (0, "", 3)


def test_worker_error_is_spelled_as_batch_key(shot_copy, run_gswap):
    result = run_gswap("batch", write_batch_file(shot_copy.root, BATCH_TOML + 'face = ["a", "b"]'), check=False)
    assert any("take.shot failed: 'face' takes face numbers" in note for note in result.get_messages("note"))


def test_batch_file_accepts_bom_and_crlf(tmp_path):
    expected = read_entries(write_batch_file(tmp_path))
    (tmp_path / "shots.toml").write_bytes(BATCH_TOML.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_entries(tmp_path / "shots.toml") == expected
    assert expected[0].arguments["sources"] == tmp_path / "source.png"


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(["plate", "source", "out", "shot", "frames", "strength", "whole_head", "consent", "shots", ""]),
    st.recursive(
        st.text("a/.#~\0\n", max_size=4) | st.integers() | st.booleans() | st.floats(), st.lists, max_leaves=3
    ),
)
def test_arbitrary_batch_value_parses_or_raises_one_line_error(tmp_path, key, value):
    other_lines = [line for line in BATCH_TOML.splitlines() if not line.startswith(f"{key} =")]
    try:
        (entry,) = read_entries(write_batch_file(tmp_path, "\n".join([*other_lines, f'"{key}" = {json.dumps(value)}'])))
        assert entry.shot_directory.is_absolute()
    except UserError as error:
        assert "shots.toml" in str(error)
        assert "\n" not in str(error)
