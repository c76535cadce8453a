"""Property groups that are stored in a .blend file: per-scene settings and per-rig properties."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import bpy
from bpy.props import (
    BoolProperty,
    CollectionProperty,
    EnumProperty,
    FloatProperty,
    FloatVectorProperty,
    IntProperty,
    IntVectorProperty,
    PointerProperty,
    StringProperty,
)

from .errors import UserError
from .scene.controls import WHOLE_HEAD_PROPERTY
from .scene.importer import find_rig_by_directory, list_rigs
from .shot import Manifest, read_manifest

_OUTPUT_DESCRIPTION = (
    "A video, a pattern such as take.####.png, or a directory. If empty, a new version in the shot directory"
)


def to_absolute_path(path: str) -> Path:
    """Return `path` as a normalized absolute path, with Blender's `//` prefix and `~` expanded."""
    return Path(os.path.normpath(Path(bpy.path.abspath(path)).expanduser().absolute()))


def to_optional_path(path: str) -> Path | None:
    return to_absolute_path(path) if path else None


def parse_path_or_literal(text: str) -> Path | str | None:
    """Return `text` as an absolute path if it contains a path separator, or else as a stripped string.

    It parses fields that accept either a file or a literal, such as a face number or a color. Blank `text` gives None.
    """
    return to_absolute_path(text) if re.search(r"[/\\]", text) else text.strip() or None


def generate_shot_paths(input_path: Path) -> Iterator[Path]:
    """Yield candidate shot directories for the plate or track at `input_path`, with increasing numeric suffixes.

    They are in the directory of the .blend file, or in that of `input_path` if the .blend file is unsaved.
    """
    name = re.sub(r"[._-]?(#+|%\d*d|\d{4,})$", "", input_path.stem) or input_path.parent.name
    for suffix_number in itertools.count(1):
        suffix = f"-{suffix_number}" if suffix_number > 1 else ""
        yield Path(bpy.data.filepath or input_path).parent / f"{name}{suffix}.shot"


class GSWAP_PG_source(bpy.types.PropertyGroup):
    path: StringProperty(name="Photo", subtype="FILE_PATH")


class GSWAP_PG_settings(bpy.types.PropertyGroup):
    def _reset_shot_on_plate_change(self, context: bpy.types.Context) -> None:
        """Clear the per-shot settings if their shot has a different plate, so that tracking cannot overwrite it."""
        if (manifest := self.try_read_manifest()) and manifest.plate and not self.has_same_plate(manifest):
            self.directory, self.holdout, self.face, self.use_frames = "", "", "", False

    plate: StringProperty(
        name="Plate",
        description="The video, or any frame of the image sequence, in which to replace a face",
        subtype="FILE_PATH",
        update=_reset_shot_on_plate_change,
    )
    face: StringProperty(
        name="Performer",
        description="The person to replace if the plate shows several: a number from Find Faces, or a photo",
        subtype="FILE_PATH",
    )
    sources: CollectionProperty(type=GSWAP_PG_source)
    consent: StringProperty(
        name="Consent",
        description="A reference to the signed releases of both people, such as a contract number. It is stored in "
        "the shot directory; delivery frames contain only a random ID for it",
    )
    preset: EnumProperty(
        name="Quality",
        description="The preset, which trades processing time for quality",
        items=(
            ("draft", "Draft", "A fast preview"),
            ("standard", "Standard", "Suitable for most shots"),
            ("final", "Final", "Maximum detail, with several times the processing time"),
            ("paper", "Paper", "The published method and schedule. It takes hours on a GPU"),
            ("smoke", "Smoke Test", "A few steps, only to verify that the pipeline runs"),
        ),
        default="standard",
    )
    directory: StringProperty(
        name="Shot Folder",
        description="The directory of the track and avatar. If empty, next to the .blend file or else the plate",
        subtype="DIR_PATH",
    )
    head_file: StringProperty(
        name="Head Model",
        description="A FLAME model (.pkl) to use instead of the built-in head",
        subtype="FILE_PATH",
    )
    colorspace: StringProperty(
        name="Colour Space",
        description="The plate's OpenColorIO color space, such as ACEScg. If empty, inferred from the files and $OCIO",
    )
    holdout: StringProperty(
        name="Roto",
        description="Mattes, as an image sequence or a video, that are white where an object occludes the face",
        subtype="FILE_PATH",
    )
    auto_holdout: BoolProperty(
        name="Find Hands and Props",
        description="Detect occluders and keep them in front of the new face, in addition to Roto",
        default=True,
    )
    use_frames: BoolProperty(name="Only Some Frames", description="Track only a frame range of the plate")
    frame_first: IntProperty(name="First", description="Video frames are numbered from 0", min=0)
    frame_last: IntProperty(name="Last", description="Video frames are numbered from 0", min=0, default=99)
    strength: FloatProperty(
        name="Likeness",
        description="From the performer (0) to the photos (1)",
        default=1,
        min=0,
        max=1,
        subtype="FACTOR",
    )
    skin_tone: FloatProperty(
        name="Skin Tone", description="From the plate's (0) to the photos' (1)", min=0, max=1, subtype="FACTOR"
    )
    whole_head: BoolProperty(
        name="Replace Whole Head",
        description="Replace hair, ears and neck too, as a large keyframed rotation requires. Otherwise only the face",
    )
    output: StringProperty(name="Output", description=_OUTPUT_DESCRIPTION, subtype="FILE_PATH")
    overwrite: BoolProperty(name="Overwrite", description="Replace files at the output that this shot did not write")
    use_passes: BoolProperty(name="Passes", description="Also write multi-layer EXRs: face, mattes, depth and more")
    background: StringProperty(
        name="Background",
        description="An image, a video, or a color such as white or #204060. If empty, the frames have alpha",
        subtype="FILE_PATH",
    )
    orbit: FloatVectorProperty(
        name="Orbit",
        description="The camera's angle around the head, to its right, in the first and the last frame",
        size=2,
        unit="ROTATION",
        step=100,
    )
    use_body: BoolProperty(name="Body", description="Include the performer's body from the plate, as a flat card")
    render_output: StringProperty(name="Output", description=_OUTPUT_DESCRIPTION, subtype="FILE_PATH")
    tracked_with: StringProperty(description="The tracking signature of the completed track", options={"HIDDEN"})
    started_with: StringProperty(description="The tracking signature when the last job started", options={"HIDDEN"})
    saved_in: StringProperty(description="The directory of the .blend file when it was saved", options={"HIDDEN"})

    @property
    def frame_range(self) -> tuple[int, int] | None:
        return (self.frame_first, self.frame_last) if self.use_frames else None

    def try_read_manifest(self) -> Manifest | None:
        """Return the manifest of the shot in `directory`, or None if it is unset or unreadable."""
        with suppress(UserError, OSError):
            return read_manifest(to_absolute_path(self.directory)) if self.directory else None
        return None

    def has_same_plate(self, manifest: Manifest) -> bool:
        return manifest.plate is not None and manifest.plate.path.resolve() == to_absolute_path(self.plate).resolve()

    @property
    def tracking_signature(self) -> str:
        """Return a signature of the settings that affect tracking.

        It contains file names instead of paths, so it is unchanged when the files are moved.
        """
        file_names = [Path(path).name for path in (self.directory, self.plate, self.face, self.head_file, self.holdout)]
        return repr((*file_names, self.frame_range, self.preset, self.colorspace, self.auto_holdout))

    def resolve_shot_directory(self) -> Path:
        """Return the absolute path of the shot directory, and set `directory` if it is empty.

        The default is the first path derived from the plate's name that does not exist or contains a shot of that
        plate.
        """
        for directory in () if self.directory else generate_shot_paths(to_absolute_path(self.plate)):
            self.directory = str(directory)
            if not directory.exists() or ((manifest := self.try_read_manifest()) and self.has_same_plate(manifest)):
                break
        return to_absolute_path(self.directory)

    def load_from_manifest(self, directory: Path) -> None:
        """Load the settings from the manifest in `directory`, so that the stage operators use that shot."""
        if self.directory and to_absolute_path(self.directory) == directory and self.tracked_with:
            return
        manifest = read_manifest(directory)
        plate = manifest.plate
        self.plate, self.colorspace = (str(plate.path), plate.colorspace) if plate else ("", "")
        self.directory, self.holdout = str(directory), str(manifest.holdout or "")
        self.face, self.auto_holdout = " ".join(map(str, manifest.face_numbers)), manifest.auto_holdout
        with suppress(TypeError):
            self.preset = manifest.preset
        if plate:
            self.use_frames, (self.frame_first, self.frame_last) = True, plate.frame_range
        self.tracked_with = self.tracking_signature


class GSWAP_PG_control(bpy.types.PropertyGroup):
    unit: FloatProperty(description="The coefficient that one unit of the shape key represents", default=1)


class GSWAP_PG_rig(bpy.types.PropertyGroup):
    def _get_display_mode(self) -> int:
        return 2 if not self.splats or self.splats.hide_viewport else 0 if self.id_data[WHOLE_HEAD_PROPERTY] else 1

    def _set_display_mode(self, mode_index: int) -> None:
        if mode_index < 2:
            self.id_data[WHOLE_HEAD_PROPERTY] = mode_index == 0
            self.id_data.update_tag()
        if self.splats:
            self.splats.hide_viewport = self.splats.hide_render = mode_index == 2
        if head := self.head:
            # Disable ray visibility instead of setting `hide_render`, which would make exporters skip the head.
            for ray_type in ("camera", "diffuse", "glossy", "transmission", "volume_scatter", "shadow"):
                setattr(head, f"visible_{ray_type}", not self.splats or mode_index == 2)
            if head.name in bpy.context.view_layer.objects:
                head.hide_set(bool(self.splats) and mode_index < 2)

    directory: StringProperty(name="Shot Folder", subtype="DIR_PATH")
    track_digest: StringProperty()
    is_swapped: BoolProperty()
    track: PointerProperty(type=bpy.types.Object)
    head: PointerProperty(type=bpy.types.Object)
    splats: PointerProperty(type=bpy.types.Object)
    camera: PointerProperty(type=bpy.types.Object)
    plate: PointerProperty(type=bpy.types.MovieClip)
    delivery: PointerProperty(type=bpy.types.Image)
    delivery_frames: IntVectorProperty(size=2)
    named: CollectionProperty(type=GSWAP_PG_control)
    expressions: CollectionProperty(type=GSWAP_PG_control)
    active_expression: IntProperty(name="Expression")
    display: EnumProperty(
        name="Show",
        items=(
            ("AVATAR", "Head", "The whole avatar, in the viewport and in renders"),
            ("FACE", "Face", "Only the face that replaces the plate's, in the viewport and in renders"),
            ("MESH", "Mesh", "The tracked mesh instead of the avatar"),
        ),
        get=_get_display_mode,
        set=_set_display_mode,
        options=set(),
    )

    def set_control_names(self, control_names: list[str], expression_names: list[str]) -> None:
        for collection, names in ((self.named, control_names), (self.expressions, expression_names)):
            collection.clear()
            for name in names:
                collection.add().name = name


def get_active_rig(context: bpy.types.Context) -> bpy.types.Object | None:
    """Return the rig that is the active object or that references it, or None if the scene has no rig.

    The fallbacks are the rig of the scene's shot directory, then the first rig in the scene.
    """
    active_object, scene_rigs = context.view_layer.objects.active, list_rigs(context.scene)
    for rig in scene_rigs:
        rig_objects = rig, rig.gswap.head, rig.gswap.splats, rig.gswap.track, rig.gswap.camera
        if active_object and active_object in rig_objects:
            return rig
    shot_rig = find_rig_by_directory(context.scene, to_absolute_path(context.scene.gswap.directory))
    return shot_rig or next(iter(scene_rigs), None)


classes = (GSWAP_PG_source, GSWAP_PG_settings, GSWAP_PG_control, GSWAP_PG_rig)
