"""Models by name, against a Hub of our own on loopback."""

import hashlib
import http.server
import json
import os
import threading
from types import SimpleNamespace

import pytest

from tests.support.checkpoints import edit_json
from tests.support.servers import firstlight, serving

COMMIT = "a" * 40


@pytest.fixture
def hub(scratch, tmp_path):
    (scratch / "pytorch_model.bin").write_bytes(b"never wanted")
    fetched = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            files = {file.name: file.read_bytes() for file in scratch.iterdir()}
            status, headers = 200, {"X-Repo-Commit": COMMIT}
            if "/acme/tiny" not in path:
                status, headers, body = 404, {"X-Error-Code": "RepoNotFound"}, b"{}"
            elif "/tree/" in path:
                entries = [
                    {"type": "file", "path": n, "size": len(d), "oid": hashlib.sha1(d).hexdigest()}
                    for n, d in files.items()
                ]
                body = json.dumps(entries).encode()
            elif path.startswith("/api/"):
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps({"id": "acme/tiny", "sha": COMMIT, "siblings": siblings}).encode()
            else:
                body = files[path.rpartition("/")[2]]
                headers["ETag"] = hashlib.sha1(body).hexdigest()
            fetched.append(path.rpartition("/")[2])
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
        env |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
        }
        yield SimpleNamespace(env=env | {"NO_PROXY": "127.0.0.1"}, fetched=fetched)
        server.shutdown()


def test_a_model_is_downloaded_once_and_then_needs_no_network(hub):
    with serving("acme/tiny", env=hub.env):
        assert "model.safetensors" in hub.fetched and "pytorch_model.bin" not in hub.fetched
    hub.fetched.clear()
    with serving("acme/tiny", env=hub.env):
        assert hub.fetched == []


def test_weights_are_not_downloaded_for_a_model_that_cannot_run(hub, scratch):
    edit_json(scratch / "config.json", model_type="gemma3")
    result = firstlight("serve", "acme/tiny", "--port=0", env=hub.env)
    assert result.returncode == 2 and "gemma3" in result.stderr
    assert "config.json" in hub.fetched and "model.safetensors" not in hub.fetched


@pytest.mark.parametrize(
    ("offline", "words"), [("0", "no such model on the Hub"), ("1", "download failed")]
)
def test_an_unknown_name(hub, offline, words):
    result = firstlight("serve", "acme/typo", "--port=0", env=hub.env | {"HF_HUB_OFFLINE": offline})
    assert result.returncode == 2 and words in result.stderr and "Traceback" not in result.stderr
