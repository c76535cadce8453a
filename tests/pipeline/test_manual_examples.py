"""Tests of the manual: its Python examples, the API that release 0.2.0 documented, and its links."""

import pkgutil
import re
from pathlib import Path

import numpy as np
import pytest

from gswap_core import demo
from gswap_core.errors import ExitStatus
from gswap_core.plate import open_plate
from gswap_core.presets import PRESETS

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
# A verbatim copy of docs/python.md in release 0.2.0. The suffix is .txt so that `ruff format` does not rewrite it.
RELEASED_PAGE = Path(__file__).parent / "fixtures" / "python_examples_0_2_0.txt"
# The full names of the identifiers in the released page that are not relative to `gswap_core` or `gswap_core.jobs`.
QUALIFIED_NAMES = {
    "Animation": "gswap_core.avatar.data.Animation",
    "AvatarSettings": "gswap_core.presets.AvatarSettings.seed",
    "Evaluation": "gswap_core.jobs.evaluate.Evaluation",
    "IdentitySettings": "gswap_core.presets.IdentitySettings",
    "Staging": "gswap_core.jobs.render.Staging",
    "dataclasses.replace": "dataclasses.replace",
    "seed": "gswap_core.presets.IdentitySettings.seed",
}
FRAME_COUNT, IMAGE_SIZE = 8, 256
CODE_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@pytest.fixture
def example_directory(swapped_shot, tmp_path, monkeypatch):
    """A working directory with a synthetic plate.mp4 and source.png, in which every preset is `smoke`."""
    demo.write_plate(tmp_path / "plate.mp4", swapped_shot.ground_truth)
    (tmp_path / "source.png").write_bytes(swapped_shot.photo.read_bytes())
    for preset_name in PRESETS:
        monkeypatch.setitem(PRESETS, preset_name, PRESETS["smoke"])
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run_python_blocks(page):
    """Execute the Python blocks of `page` in order, and return their shared namespace."""
    text, namespace = page.read_text("utf-8"), {}
    for match in CODE_BLOCK_PATTERN.finditer(text):
        if match[1] == "python":
            # The padding makes the line numbers of a traceback match those of `page`.
            padding = "\n" * text.count("\n", 0, match.start(2))
            exec(compile(padding + match[2], str(page), "exec"), namespace)
    return namespace


def read_prose(page):
    """Return the text of `page` without its fenced code blocks."""
    return CODE_BLOCK_PATTERN.sub("", page.read_text("utf-8"))


def read_video(path):
    return np.stack([frame.make_proxy(IMAGE_SIZE) for frame in open_plate(Path(path)).read_frames()])


def get_heading_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.+)$", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def assert_distinct_videos(*file_names):
    videos = [read_video(file_name) for file_name in file_names]
    assert {video.shape for video in videos} == {(FRAME_COUNT, IMAGE_SIZE, IMAGE_SIZE, 3)}
    assert len({video.tobytes() for video in videos}) == len(file_names)


def assert_head_render(image):
    assert image.shape == (IMAGE_SIZE, IMAGE_SIZE, 4)
    assert image[..., 3].min() < 0.01 and image[..., 3].max() > 0.9


def test_current_python_examples_write_documented_outputs(example_directory, capsys):
    page = REPOSITORY_ROOT / "docs" / "python.md"
    namespace = run_python_blocks(page)

    assert (example_directory / "take.shot" / "swapped.npz").is_file()
    assert (namespace["result"].files, namespace["result"].missed_frames) == ([Path("take.mp4")], [])
    assert namespace["comp_result"].files == sorted(Path("comp").glob("*.png"))
    assert [file.stem for file in namespace["comp_result"].files] == ["0000", "0001", "0002", "0003"]
    assert namespace["rendered_files"] == sorted(Path("head").glob("*.exr"))
    assert [file.stem for file in namespace["rendered_files"]] == ["0000", "0001"]
    assert (namespace["job_result"].files, namespace["job_result"].status) == ([Path("seed1.mp4")], ExitStatus.DONE)
    assert_distinct_videos("plate.mp4", "take.mp4", "smile.mp4", "side.mp4", "seed1.mp4", "unmatched.mp4", "sweep.mp4")
    assert f"# {namespace['error_message']}\n" in page.read_text("utf-8")
    assert f": {FRAME_COUNT} of {FRAME_COUNT}\n" in capsys.readouterr().out
    assert_head_render(namespace["image"])


def test_released_python_examples_write_documented_outputs(example_directory, capsys):
    namespace = run_python_blocks(RELEASED_PAGE)

    assert (example_directory / "take.shot" / "swapped.npz").is_file()
    assert (namespace["delivery"].files, namespace["delivery"].status) == ([Path("take.mp4")], ExitStatus.DONE)
    assert_distinct_videos("plate.mp4", "take.mp4", "smile.mp4", "side.mp4")
    assert f": {FRAME_COUNT} of {FRAME_COUNT}\n" in capsys.readouterr().out
    assert_head_render(namespace["picture"])


def test_released_names_are_importable():
    qualified_names = set()
    for line in read_prose(RELEASED_PAGE).splitlines():
        package = "gswap_core.jobs" if line.startswith("|") else "gswap_core"
        for name in re.findall(r"`([\w.]+)`", line):
            default_name = name if name.startswith("gswap_core") else f"{package}.{name}"
            qualified_names.add(QUALIFIED_NAMES.get(name, default_name))

    assert {"gswap_core.jobs.identity.Source.read", "gswap_core.track.fit.track_head"} <= qualified_names
    for name in sorted(qualified_names):
        pkgutil.resolve_name(name)


def test_relative_links_and_anchors_resolve():
    pages = [REPOSITORY_ROOT / "README.md", REPOSITORY_ROOT / "CHANGELOG.md", *REPOSITORY_ROOT.glob("docs/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!https?://)([^)]+)\)", read_prose(page))]
    broken_links = []
    for page, link in links:
        relative_path, _, anchor = link.partition("#")
        target = page.parent / relative_path if relative_path else page
        if not target.exists() or (anchor and anchor not in get_heading_anchors(target)):
            broken_links.append(f"{page.name}: {link}")

    assert links
    assert broken_links == []
