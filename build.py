"""Build the Blender extension, including gswap_core, as a zip archive that installs by drag and drop."""

from __future__ import annotations

import argparse
import tomllib
import zipfile
from pathlib import Path

from gswap_core.networks.bundled_weights import bundle_weights

ROOT = Path(__file__).resolve().parent


def collect_archive_files() -> dict[str, Path]:
    """Return the mapping from each archive member name to its source file."""
    files = {name: ROOT / name for name in ("blender_manifest.toml", "LICENSE")}
    files["core/pyproject.toml"] = ROOT / "pyproject.toml"
    # Importing the schema from `gswap_core` would load torch into Blender, so the extension gets its own copy.
    files["schema.py"] = ROOT / "gswap_core" / "shot" / "schema.py"
    for package, archive_directory in (("gswap_blender", Path()), ("gswap_core", Path("core/gswap_core"))):
        for file in (ROOT / package).rglob("*"):
            relative_path = file.relative_to(ROOT / package)
            if file.is_file() and not any(part.startswith((".", "__pycache__")) for part in relative_path.parts):
                files[(archive_directory / relative_path).as_posix()] = file
    return files


def build_extension(output_directory: Path) -> Path:
    """Write the extension's zip archive to `output_directory` and return its path."""
    bundle_weights()
    manifest = tomllib.loads((ROOT / "blender_manifest.toml").read_text("utf-8"))
    path = output_directory / f"{manifest['id']}-{manifest['version']}.zip"
    output_directory.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for name, file in sorted(collect_archive_files().items()):
            archive.write(file, name)
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="the output directory (default: dist)")
    print(build_extension(parser.parse_args().out))
