"""Downloads from a mock hub on loopback, through the real client."""

import errno
import hashlib
import os
import subprocess
import sys
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.utils import _http
from transformers import Dinov2Config, Dinov2Model

from fieldmark.backbones.onnx_backend import OnnxBackbone
from fieldmark.backbones.registry import DINOV2_SMALL, REGISTRY, BackboneSpec, fetch_weights_file
from fieldmark.backbones.torch_backend import TorchBackbone
from fieldmark.errors import BackboneError

PIXELS = np.random.default_rng(0).integers(0, 256, (28, 28, 3), np.uint8)
LOADERS = {
    "onnx": lambda checkpoint: OnnxBackbone(checkpoint, None),
    "torch": lambda checkpoint: TorchBackbone(checkpoint, "cpu", torch.float32),
}
CORRUPTIONS = {
    "truncated": lambda content: content[: len(content) // 2],
    "empty": lambda content: b"",
    "zeroed tail": lambda content: content[:-4096] + bytes(4096),  # still valid safetensors
}


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        hub.requests.append((self.command, self.path, self.headers["User-Agent"]))
        self.send_response(hub.status)
        self.send_header("X-Repo-Commit", DINOV2_SMALL.revision)
        self.send_header("ETag", hub.etag)
        self.send_header("Content-Length", str(len(hub.content)))
        # As on the real hub, the file is offered through Xet too.
        self.send_header("X-Xet-Hash", "0" * 64)
        self.send_header("X-Xet-Refresh-Route", f"{hub.endpoint}/xet-token")
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.content)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """The weights file of a randomly initialized DINOv2 with one small block."""
    config = Dinov2Config(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        image_size=DINOV2_SMALL.spec.pretrained_size_px,
    )
    Dinov2Model(config).save_pretrained(directory := tmp_path_factory.mktemp("model"))
    return (directory / "model.safetensors").read_bytes()


@pytest.fixture
def checkpoint(weights, monkeypatch):
    checkpoint = replace(
        DINOV2_SMALL, repository="tests/tiny", block_count=1, head_count=2, embed_dim=16
    )
    spec = BackboneSpec("tiny", hashlib.sha256(weights).hexdigest())
    monkeypatch.setitem(REGISTRY, checkpoint, spec)
    return checkpoint


@pytest.fixture
def hub(weights, checkpoint, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.requests, server.status, server.content = [], 200, weights
        server.etag, server.cache = checkpoint.spec.weights_sha256, tmp_path / "hub"
        server.endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(
            constants.ENDPOINT, server.endpoint
        )
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(server.cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def get_error_message(checkpoint, load=fetch_weights_file):
    with pytest.raises(BackboneError) as caught:
        load(checkpoint)
    return str(caught.value)


def run_script(hub, checkpoint, preamble, call):
    """Run `call` in a process with the client's default settings, and return its stdout."""
    script = f"""
{preamble}
from fieldmark import BackboneError
from fieldmark.backbones.registry import REGISTRY, BackboneSpec, Checkpoint, fetch_weights_file
checkpoint = {checkpoint!r}
REGISTRY[checkpoint] = {checkpoint.spec!r}
try:
    {call}
except BackboneError as error:
    print(error)
"""
    excluded = ("HF_", "DISABLE_TELEMETRY", "DO_NOT_TRACK")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(excluded)}
    environment |= {"HF_ENDPOINT": hub.endpoint, "HF_HOME": str(hub.cache.parent)}
    return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("backend", LOADERS)
def test_a_corrupt_file_is_downloaded_again(hub, checkpoint, weights, backend, corruption):
    expected_tokens, _ = LOADERS[backend](checkpoint).encode_pixels(PIXELS)
    path = fetch_weights_file(checkpoint)
    assert [method for method, *_ in hub.requests] == ["HEAD", "GET"]
    path.write_bytes(CORRUPTIONS[corruption](weights))

    tokens, _ = LOADERS[backend](checkpoint).encode_pixels(PIXELS)

    assert np.array_equal(tokens, expected_tokens)
    assert path.read_bytes() == weights
    assert [method for method, *_ in hub.requests] == ["HEAD", "GET"] * 2


@pytest.mark.parametrize("backend", LOADERS)
def test_a_corrupt_file_is_named_when_offline(hub, checkpoint, backend, monkeypatch):
    (path := fetch_weights_file(checkpoint)).write_bytes(b"partial")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert get_error_message(checkpoint, LOADERS[backend]) == (
        f"{path} is truncated or corrupt. Cannot download tests/tiny: offline mode is on. "
        "Connect to the internet and unset HF_HUB_OFFLINE."
    )


def test_a_download_with_the_wrong_checksum_is_rejected(hub, checkpoint, weights):
    hub.content = CORRUPTIONS["zeroed tail"](weights)
    assert "model.safetensors does not have the published SHA-256" in get_error_message(checkpoint)


def test_an_unreadable_file_is_named(hub, checkpoint):
    (path := fetch_weights_file(checkpoint)).unlink()
    path.mkdir()
    assert get_error_message(checkpoint).startswith(f"Cannot read {path}: Is a directory.")


def format_cache_error(hub, error_number):
    return (
        f"Cannot download tests/tiny: the hub cache {hub.cache} is not writable "
        f"({os.strerror(error_number)}). Fix that, or set HF_HUB_CACHE to another directory."
    )


def test_a_file_at_the_cache_path_is_named(hub, checkpoint):
    hub.cache.touch()
    assert get_error_message(checkpoint) == format_cache_error(hub, errno.ENOTDIR)


def test_a_read_only_cache_is_named(hub, checkpoint, monkeypatch):
    def deny_mkdir(path, *_):  # root ignores permission bits
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)

    monkeypatch.setattr(os, "mkdir", deny_mkdir)
    assert get_error_message(checkpoint) == format_cache_error(hub, errno.EACCES)


def test_a_write_that_fails_during_the_download_is_named(hub, checkpoint):
    preamble = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))"
    output = run_script(hub, checkpoint, preamble, "fetch_weights_file(checkpoint)")
    assert output == f"{format_cache_error(hub, errno.EFBIG)}\n"


def test_an_http_error_gives_its_status(hub, checkpoint):
    hub.status = 403
    assert f"{hub.endpoint} answered with HTTP 403." in get_error_message(checkpoint)


def test_a_failed_connection_suggests_connecting_to_the_internet(hub, checkpoint, monkeypatch):
    monkeypatch.setattr(HubHandler, "do_HEAD", lambda handler: None)  # closes without a response
    monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)  # between the client's retries
    message = get_error_message(checkpoint)
    assert f"{hub.endpoint} is unreachable" in message
    assert "Connect to the internet" in message


@pytest.mark.parametrize(
    ("preamble", "call"),
    [
        ("", "fetch_weights_file(checkpoint)"),
        ("from huggingface_hub import hf_hub_download", "fetch_weights_file(checkpoint)"),
        pytest.param(
            "from fieldmark.backbones.torch_backend import TorchBackbone",
            "TorchBackbone(checkpoint, 'cpu')",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["fieldmark first", "huggingface_hub first", "transformers first"],
)
def test_no_import_order_sends_telemetry(hub, checkpoint, preamble, call):
    assert run_script(hub, checkpoint, preamble, call) == ""
    path = f"/tests/tiny/resolve/{checkpoint.revision}/model.safetensors"
    assert [request[:2] for request in hub.requests] == [("HEAD", path), ("GET", path)]
    for *_, user_agent in hub.requests:
        fields = [field.partition("/")[0] for field in user_agent.split("; ")]
        assert fields == ["unknown", "hf_hub", "python"]
