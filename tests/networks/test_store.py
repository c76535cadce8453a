import dataclasses
import hashlib
import io
import socket
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gswap_core import progress
from gswap_core.cli.spelling import format_for_cli
from gswap_core.errors import UserError
from gswap_core.networks import download, store
from gswap_core.networks.download import DownloadSource
from gswap_core.networks.store import ModelPaths, fetch_model, find_networks, find_sface, list_models
from gswap_core.utils.cache import get_cache_directory

WEIGHTS = bytes(range(256)) * 10_000


def create_zip_archive(member):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("detector.onnx", b"unused")
        archive.writestr(member, WEIGHTS)
    return buffer.getvalue()


class ModelRequestHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200)
        self.end_headers()

    def do_GET(self):
        name, fault = self.path[1:], self.server.fault
        self.server.requested_names.append(name)
        body = self.server.files[name]
        self.send_response(404 if fault == "missing" else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write({"corrupt": body[::-1], "truncated": body[: len(body) // 2], "missing": b""}.get(fault, body))

    def log_message(self, *_):
        pass


class RecordingListener(progress.Listener):
    def __init__(self):
        self.progress_events, self.messages = [], []

    def progress(self, task, done, total):
        self.progress_events.append((task, done, total))

    def note(self, text):
        self.messages.append(text)


@pytest.fixture
def listener():
    recorder = RecordingListener()
    with progress.listening(recorder):
        yield recorder


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """Serve every registry entry from a local HTTP server, so that no test in this module contacts a real host."""
    monkeypatch.setenv("GSWAP_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("GSWAP_MODELS", raising=False)
    monkeypatch.delenv("GSWAP_OFFLINE", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), ModelRequestHandler) as server:
        server.fault, server.requested_names = None, []
        server.files = {
            entry.name: create_zip_archive(entry.source.member) if entry.source.member else WEIGHTS
            for entry in store._REGISTRY
        }
        redirect_registry_urls(monkeypatch, server.server_port, server.files)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def redirect_registry_urls(monkeypatch, port, files):
    def redirect_entry(entry):
        body = files[entry.name]
        url = f"http://127.0.0.1:{port}/{entry.name}"
        source = DownloadSource(url, hashlib.sha256(body).hexdigest(), len(body), entry.source.member)
        return dataclasses.replace(entry, source=source)

    monkeypatch.setattr(store, "_REGISTRY", tuple(map(redirect_entry, store._REGISTRY)))


def list_cached_files():
    return [path for path in get_cache_directory().rglob("*") if path.is_file() and path.suffix != ".lock"]


def test_default_models_download_once_and_report_progress(server, listener):
    networks = find_networks()
    assert networks.arcface.read_bytes() == networks.rvm.read_bytes() == WEIGHTS
    assert networks.facenet is None
    assert find_networks() == networks
    assert server.requested_names == ["auraface", "rvm"]
    assert listener.progress_events[0] == ("Downloading auraface", 0, len(WEIGHTS))
    assert listener.progress_events[-1] == ("Downloading rvm", len(WEIGHTS), len(WEIGHTS))


def test_sface_downloads_only_for_evaluation(server):
    assert find_sface().read_bytes() == WEIGHTS
    assert find_sface() == fetch_model("sface")
    assert find_networks(download=False) == ModelPaths()
    assert server.requested_names == ["sface"]


def test_offline_mode_downloads_nothing(server, monkeypatch):
    monkeypatch.setenv("GSWAP_OFFLINE", "1")
    assert (find_networks(), find_sface()) == (ModelPaths(), None)
    with pytest.raises(UserError, match="GSWAP_OFFLINE"):
        fetch_model("rvm")
    assert server.requested_names == []


def test_find_networks_skips_download_when_disabled(server):
    assert find_networks(download=False) == ModelPaths()
    assert server.requested_names == []


def test_fetched_noncommercial_model_overrides_default(server, listener):
    find_networks()
    path = fetch_model("buffalo_l")
    assert path.read_bytes() == WEIGHTS
    assert list(path.parent.iterdir()) == [path]
    assert find_networks().arcface == path == fetch_model("buffalo_l")
    assert server.requested_names.count("buffalo_l") == 1
    assert "not licensed for commercial use" in listener.messages[0]
    assert "buffalo_l (non-commercial)" in find_networks().format_summary()


def test_default_download_is_skipped_for_cached_role(server):
    fetch_model("buffalo_l")
    find_networks()
    assert server.requested_names == ["buffalo_l", "rvm"]


@pytest.mark.parametrize(
    ("fault", "error_text"), [("corrupt", "sha256"), ("truncated", "connection"), ("missing", "404")]
)
def test_failed_download_leaves_no_files_and_is_nonfatal(server, listener, fault, error_text):
    server.fault = fault
    with pytest.raises(UserError, match=error_text):
        fetch_model("rvm")
    assert find_networks() == ModelPaths()
    assert [error_text in message for message in listener.messages] == [True, True]
    assert list_cached_files() == []
    server.fault = None
    assert find_networks().rvm.read_bytes() == WEIGHTS


@pytest.mark.parametrize("host_behavior", ["connection_refused", "unresponsive"])
def test_unreachable_host_is_logged(server, listener, monkeypatch, host_behavior):
    monkeypatch.setattr(download, "CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as server_socket:
        server_socket.bind(("127.0.0.1", 0))
        if host_behavior == "unresponsive":
            server_socket.listen()
        redirect_registry_urls(monkeypatch, server_socket.getsockname()[1], server.files)
        assert find_networks() == ModelPaths()
        with pytest.raises(UserError, match="unreachable"):
            fetch_model("rvm")
    assert ["unreachable" in message for message in listener.messages] == [True, True]


def test_concurrent_fetches_download_once_and_remove_stale_partial_file(server):
    partial_directory = get_cache_directory() / "models" / "rvm" / "partial"
    partial_directory.mkdir(parents=True)
    (partial_directory / "download").write_bytes(WEIGHTS[:100])
    with ThreadPoolExecutor() as executor:
        (path,) = set(executor.map(fetch_model, ["rvm"] * 3))
    assert (server.requested_names, list_cached_files(), path.read_bytes()) == (["rvm"], [path], WEIGHTS)


def test_unwritable_cache_raises_user_error():
    get_cache_directory().write_text("not a directory")
    with pytest.raises(UserError, match="cannot write"):
        fetch_model("rvm")


def test_unknown_model_name_error_lists_valid_names():
    with pytest.raises(UserError, match="auraface"):
        fetch_model("arcface")


def test_user_model_directory_overrides_cache(server, monkeypatch, tmp_path):
    fetch_model("auraface")
    monkeypatch.setenv("GSWAP_MODELS", str(tmp_path))
    assert find_networks() == ModelPaths()
    (tmp_path / "rvm.onnx").write_bytes(b"any bytes")
    assert find_networks() == ModelPaths(rvm=tmp_path / "rvm.onnx")
    assert f"put arcface.onnx, facenet.pt in {tmp_path}" in find_networks().format_summary()
    assert list_models()[-1].location == str(tmp_path / "rvm.onnx")
    assert server.requested_names == ["auraface"]


def test_nonexistent_user_model_directory_raises_user_error(monkeypatch, tmp_path):
    monkeypatch.setenv("GSWAP_MODELS", str(tmp_path / "nonexistent"))
    with pytest.raises(UserError, match="nonexistent, which is not a directory"):
        find_networks()


def test_summary_lists_active_and_missing_models():
    assert format_for_cli(ModelPaths().format_summary()) == (
        "Networks: MediaPipe landmarks, MediaPipe matte, dlib. Missing: arcface, facenet, rvm "
        "(run `gswap models` with --fetch to download auraface, facenet (non-commercial), rvm)."
    )
    fetch_model("facenet")
    summary = find_networks().format_summary()
    assert summary == "Networks: MediaPipe landmarks, dlib, auraface, facenet (non-commercial), rvm."


def test_list_models_reports_each_location():
    path = fetch_model("rvm")
    locations = {model.name: model.location for model in list_models()}
    assert (locations["dlib"], locations["auraface"], locations["rvm"]) == ("embedded", "absent", str(path))


def test_store_module_does_not_import_torch():
    script = "import sys, gswap_core.networks.store; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
