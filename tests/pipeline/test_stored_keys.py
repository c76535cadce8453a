"""Tests that stored keys, file names and cache keys equal those of release 0.2.0.

Each expected hash was computed by that release. If one fails, the change would outdate or break users' shots.
"""

import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import pytest

from gswap_core import progress
from gswap_core.avatar.data import Animation
from gswap_core.avatar.reconstruct import TRAINING_TASK
from gswap_core.identity.finetune import FINETUNING_TASK
from gswap_core.identity.refine import REFINEMENT_TASK
from gswap_core.jobs import composite
from gswap_core.jobs.animation_file import AnimationRecord
from gswap_core.jobs.identity import Source, give_identity
from gswap_core.jobs.track import track
from gswap_core.jobs.train import train
from gswap_core.networks.store import ModelPaths
from gswap_core.presets import PRESETS, AvatarSettings
from gswap_core.shot import checkpoints, hash_inputs, open_shot
from gswap_core.utils.serialization import hash_record, load_record, save_record
from gswap_core.utils.stored_keys import Key

SMOKE_PRESET = PRESETS["smoke"]


class RejectWorkListener(progress.Listener):
    def progress(self, task, done, total):
        raise AssertionError(f"the shot is outdated: {task!r} started")


@pytest.fixture
def stored_shot(tmp_path):
    directory = shutil.copytree(Path(__file__).parent / "fixtures" / "format1", tmp_path / "job")
    with open_shot(directory / "take.shot") as shot:
        yield shot


@pytest.mark.parametrize(
    ("preset_name", "expected_hashes"),
    [
        ("draft", ["b424a0ca76d4bce5", "813e24936da9882c", "d98c5ff963ad30bb"]),
        ("standard", ["3905232a64fe8e61", "84f8cd6d945f17c3", "d98c5ff963ad30bb"]),
        ("final", ["2039005a51cc19e8", "6fc8f8bd88b339ca", "d98c5ff963ad30bb"]),
        ("paper", ["9e940a9ae96d472b", "5bb152feceac041f", "504ba2ad69ecfd0f"]),
        ("smoke", ["edb1a0505e69d01b", "267d79de31fafb6d", "d98c5ff963ad30bb"]),
    ],
)
def test_preset_hashes_match_release(preset_name, expected_hashes):
    preset = PRESETS[preset_name]
    assert [
        hash_inputs(settings)[:16] for settings in (preset.avatar, preset.identity, preset.composite)
    ] == expected_hashes


def test_added_setting_changes_cache_key_only_when_not_default():
    @dataclass(frozen=True)
    class ExtendedSettings(AvatarSettings):
        sharpness: Annotated[float, Key("sharpness", optional=True)] = 1.0

    settings = ExtendedSettings(**vars(SMOKE_PRESET.avatar))
    assert hash_inputs(settings) == hash_inputs(SMOKE_PRESET.avatar)
    assert hash_inputs(replace(settings, sharpness=2.0)) != hash_inputs(settings)


def test_value_without_explicit_key_is_rejected():
    @dataclass(frozen=True)
    class ExtendedSettings(AvatarSettings):
        sharpness: float = 1.0

    with pytest.raises(TypeError, match="sharpness"):
        hash_inputs(ExtendedSettings(**vars(SMOKE_PRESET.avatar)))
    with pytest.raises(TypeError, match="no stable representation"):
        hash_inputs([SMOKE_PRESET.avatar])


def test_record_keys_dtypes_and_values_match_release(stored_shot, tmp_path):
    records_by_hash = {
        "82429c10d5d1ab23": stored_shot.footage().landmark_track,
        "8d4eab05a827684f": stored_shot.head(),
        "c59ae59484ce561f": stored_shot.track(),
        "9d65a1379b552710": stored_shot.avatar(),
        "04575cd23c0d8a62": stored_shot.swapped(),
        "e011cf3c526bd518": AnimationRecord.from_animation(Animation.tracked(stored_shot.track())),
    }
    for expected_hash, record in records_by_hash.items():
        save_record(tmp_path / "record.npz", record)
        assert hash_record(load_record(tmp_path / "record.npz", type(record)))[:16] == expected_hash, type(record)


def test_manifest_keys_match_release(stored_shot):
    path = stored_shot.directory / "shot.json"
    expected = json.loads(path.read_bytes()) | {"earlier_consents": {}}
    stored_shot.save_manifest()
    assert json.loads(path.read_bytes()) == expected


def test_tracking_cache_keys_match_release(stored_shot):
    stored_shot.manifest.steps |= {
        "footage": "487ad71f93cf5b778bc3f3739377afb473bcbbb7f9b6a0076fd77d9447879057",
        "track": "69738e2fe9e40b0bc8c94d46828e729f0306fe58231b72984e15c82a3b365024",
        "occluders": "1cebb52a05bfde0dc919741b13fed040b89d632c34bcaf4c6179c3d353e079d4",
    }
    with progress.listening(RejectWorkListener()):
        track(stored_shot, stored_shot.plate(), SMOKE_PRESET.track, ModelPaths())
    assert stored_shot.is_up_to_date("swapped")


def test_training_cache_keys_match_release(stored_shot):
    stored_shot.manifest.steps["swapped"] = "40ef9bbb671fe4cd9dbdab7906ca7d72d8b6ac9851e58a84c28edeb8fc96ebb4"
    expected_steps = dict(stored_shot.manifest.steps)
    with progress.listening(RejectWorkListener()):
        train(stored_shot, SMOKE_PRESET.avatar)
        give_identity(
            stored_shot, Source([], stored_shot.manifest.consent, [], "photo hash", []), SMOKE_PRESET.identity
        )
    assert stored_shot.manifest.steps == expected_steps


def test_output_cache_key_matches_release(stored_shot, tmp_path, monkeypatch):
    monkeypatch.setattr(composite, "__version__", "0.2.0")
    animation = Animation.tracked(stored_shot.track())
    composite.composite(stored_shot, tmp_path / "comp.mov", SMOKE_PRESET.composite, animation=animation)
    output_cache_key = (stored_shot.directory / "delivered.txt").read_text().split()[-1]
    assert output_cache_key == "fbf0d28b5a3ed9fc1eb040775cd9b7ac22ea0e771a81fdfc75e2e7285e3f4dbf"


def test_checkpoint_file_names_match_release(stored_shot, monkeypatch):
    monkeypatch.setattr(checkpoints, "__version__", "0.2.0")
    with checkpoints.open_checkpoint_store(stored_shot, "avatar", stored_shot.get_cache_key("avatar")) as store:
        for task in TRAINING_TASK, REFINEMENT_TASK, FINETUNING_TASK:
            store.save_state(task.checkpoint_id, {})
        assert {file.name for file in stored_shot.directory.glob("checkpoint.*")} == {
            f"checkpoint.avatar.c282359777858a40.{suffix}.npz" for suffix in ("4122b568", "961aeb4a", "4c8b7bce")
        }
