"""Atomic, checksum-verified file downloads."""

from __future__ import annotations

import hashlib
import shutil
import threading
import time
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock
import requests

from gswap_core import progress
from gswap_core.errors import UserError
from gswap_core.utils.atomic_write import commit_files

CONNECT_TIMEOUT_SECONDS = 4.0
READ_TIMEOUT_SECONDS = 30.0


@dataclass(frozen=True)
class DownloadSource:
    """The official download location of a network."""

    url: str
    sha256: str
    """Expected SHA-256 digest of the file at `url`."""
    size: int
    """File size in bytes, used only for progress reporting."""
    member: str | None = None
    """Name of the archive member to extract, if `url` is a zip archive."""


def find_reachable_urls(urls: Iterable[str]) -> set[str]:
    """Return the `urls` whose hosts respond within `CONNECT_TIMEOUT_SECONDS`, probing them concurrently.

    A socket timeout does not bound the wait: it excludes DNS resolution and restarts for each address of a host.
    """
    reachable_urls: list[str] = []

    def probe_url(url: str) -> None:
        with suppress(requests.RequestException):
            requests.head(url, timeout=CONNECT_TIMEOUT_SECONDS)
            reachable_urls.append(url)

    threads = [threading.Thread(target=probe_url, args=(url,), daemon=True) for url in urls]
    deadline = time.monotonic() + CONNECT_TIMEOUT_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(deadline - time.monotonic())
    return set(reachable_urls)


def download_file(source: DownloadSource, destination: Path, task_name: str) -> None:
    """Download `source` to `destination`, reporting progress in bytes under `task_name`."""
    try:
        with _lock_temporary_directory(destination.parent) as temporary_directory:
            if destination.is_file():
                return
            file_path = temporary_directory / "download"
            if _stream_to_file(source, file_path, task_name) != source.sha256:
                raise UserError(f"{source.url} failed its sha256 check and was discarded")
            if source.member:
                with zipfile.ZipFile(file_path) as archive:
                    file_path = Path(archive.extract(source.member, temporary_directory))
            commit_files({destination: file_path})
    except requests.HTTPError as error:
        raise UserError(f"cannot download {source.url}: {error}") from error
    except requests.RequestException as error:
        raise UserError(f"cannot download {source.url}: the connection failed ({type(error).__name__})") from error
    except OSError as error:
        raise UserError(f"cannot write {destination}: {error.strerror}") from error


@contextmanager
def _lock_temporary_directory(directory: Path) -> Iterator[Path]:
    """Yield a temporary subdirectory of `directory` under an exclusive file lock, and delete it on exit.

    Concurrent jobs therefore download a file once, and partial files left by a killed job are removed.
    """
    temporary_directory = directory / "partial"
    directory.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(directory.with_name(f"{directory.name}.lock")):
        temporary_directory.mkdir(exist_ok=True)
        try:
            yield temporary_directory
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)


def _stream_to_file(source: DownloadSource, file_path: Path, task_name: str) -> str:
    """Stream `source` into `file_path` and return its SHA-256 digest."""
    digest = hashlib.sha256()
    with (
        requests.get(source.url, stream=True, timeout=(CONNECT_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS)) as response,
        file_path.open("wb") as stream,
    ):
        response.raise_for_status()
        progress.update_progress(task_name, 0, source.size)
        for chunk in response.iter_content(1 << 20):
            stream.write(chunk)
            digest.update(chunk)
            progress.update_progress(task_name, min(stream.tell(), source.size), source.size)
    return digest.hexdigest()
