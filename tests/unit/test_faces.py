"""Tracking and preparing real faces."""

import functools
import hashlib
import http.server
import threading

import pytest

from lib.errors import UserError
from lib.faces.download import ModelFile, model_path


def test_a_model_is_downloaded_once_and_verified(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "model.task").write_bytes(b"weights")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/model.task"
        model = ModelFile(url, hashlib.sha256(b"weights").hexdigest())
        with pytest.raises(UserError, match="wrong SHA-256"):
            model_path(ModelFile(url, "0" * 64), None)
        with pytest.raises(UserError, match="--models DIR"):
            model_path(ModelFile(url + "2", model.sha256), None)
        path = model_path(model, None)
        server.shutdown()
    assert model_path(model, None) == path and path.read_bytes() == b"weights"
    path.write_bytes(b"altered")
    with pytest.raises(UserError, match="wrong SHA-256"):
        model_path(model, path.parent)
