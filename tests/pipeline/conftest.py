import json
from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image

from gswap_core.cli import main


@dataclass
class CommandResult:
    status: int
    events: list

    def get_messages(self, event_type):
        return [event["text"] for event in self.events if event["event"] == event_type]

    @property
    def task_names(self):
        return {event["task"] for event in self.events if event["event"] == "progress"}

    def assert_error(self, *expected_substrings):
        """Assert that the command failed with a single one-line error that contains all `expected_substrings`."""
        (message,) = self.get_messages("error")
        assert self.status != 0
        assert "\n" not in message
        assert all(str(substring) in message for substring in expected_substrings), message


@pytest.fixture(autouse=True)
def offline_model_environment(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("GSWAP_MODELS", str(tmp_path_factory.mktemp("models")))
    monkeypatch.setenv("GSWAP_OFFLINE", "1")


@pytest.fixture
def run_gswap(capsys):
    """Return a function that runs a command in this process and, if `check` is true, asserts that it succeeded."""

    def run_command(*arguments, check=True):
        capsys.readouterr()
        status = main([*map(str, arguments), "--json"])
        result = CommandResult(status, [json.loads(line) for line in capsys.readouterr().out.splitlines()])
        assert not check or (status, result.events[-1]) == (0, {"event": "done"})
        return result

    return run_command


@pytest.fixture
def make_swap_arguments(shot_copy):
    """Return a function that builds the `swap` arguments that created the test shot, with `overrides` applied."""

    def make_arguments(plate=shot_copy.plate, **overrides):
        options = {
            "source": shot_copy.photo,
            "consent": shot_copy.consent,
            "out": shot_copy.output_pattern,
            "shot": shot_copy.directory,
        }
        options |= {"preset": "smoke"} | overrides
        return ["swap", str(plate), *(f"--{name.replace('_', '-')}={value}" for name, value in options.items())]

    return make_arguments


@pytest.fixture
def read_images():
    """Return a function that reads the PNG files in the directory of `pattern` into one array."""
    return lambda pattern: np.stack([np.asarray(Image.open(file)) for file in sorted(pattern.parent.glob("[!.]*.png"))])
