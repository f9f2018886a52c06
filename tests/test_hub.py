"""Models by name, against a Hub of our own on loopback."""

import hashlib
import http.server
import json
import os
import shutil
import threading
from types import SimpleNamespace

import pytest

from firstlight import FirstlightError, plan
from firstlight.checkpoint.source import Source
from tests.support.checkpoints import edit_json, write_checkpoint
from tests.support.servers import firstlight, serving

COMMIT = "a" * 40


@pytest.fixture
def hub(scratch, tmp_path):
    (scratch / "pytorch_model.bin").write_bytes(b"never wanted")
    fetched, weight_bytes, tokens = [], [], {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            name = path.rpartition("/")[2]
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
                siblings = [{"rfilename": own} for own in files]
                body = json.dumps({"id": "acme/tiny", "sha": COMMIT, "siblings": siblings}).encode()
            elif name not in files:
                status, headers, body = 404, {"X-Error-Code": "EntryNotFound"}, b"{}"
            elif "Range" in self.headers and "/store/" not in path:
                # The Hub sends requests for weights on to another host.
                address = f"http://localhost:{self.server.server_port}/store/acme/tiny/{name}"
                status, headers, body = 302, {"Location": address}, b""
            else:
                body = files[name]
                headers["ETag"] = hashlib.sha1(body).hexdigest()
                if asked := self.headers["Range"]:
                    last = int(asked.removeprefix("bytes=0-"))
                    headers["Content-Range"] = f"bytes 0-{last}/{len(body)}"
                    status, body = 206, body[: last + 1]
                if name.endswith(".safetensors") and self.command == "GET":
                    weight_bytes.append(len(body))
            fetched.append(name)
            tokens[self.headers["Host"].partition(":")[0]] = self.headers["Authorization"]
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
        env["NO_PROXY"] = "127.0.0.1,localhost"
        yield SimpleNamespace(env=env, fetched=fetched, weight_bytes=weight_bytes, tokens=tokens)
        server.shutdown()


def test_a_model_is_downloaded_once_and_then_needs_no_network(hub):
    with serving("acme/tiny", env=hub.env):
        assert "model.safetensors" in hub.fetched and "pytorch_model.bin" not in hub.fetched
    hub.fetched.clear()
    with serving("acme/tiny", env=hub.env):
        assert hub.fetched == []


def header_bytes(folder):
    return [8 + int.from_bytes(f.read_bytes()[:8], "little") for f in folder.glob("*.safetensors")]


@pytest.mark.parametrize(
    ("change", "words"), [({"model_type": "gemma3"}, "gemma3"), ({"hidden_size": 48}, "shape")]
)
def test_weights_are_not_downloaded_for_a_model_that_cannot_run(hub, scratch, change, words):
    edit_json(scratch / "config.json", **change)
    result = firstlight("serve", "acme/tiny", "--port=0", env=hub.env)
    assert result.returncode == 2 and words in result.stderr
    assert hub.weight_bytes == [8, *header_bytes(scratch)]


def test_a_plan_reads_only_headers_and_shows_the_token_only_to_the_hub(hub, scratch):
    (scratch / "model.safetensors").unlink()
    write_checkpoint(scratch, shard="100KB")
    env = hub.env | {"HF_TOKEN": "hf_secret"}
    remote = json.loads(firstlight("plan", "acme/tiny", "--port=0", "--json", env=env).stdout)
    assert remote["ok"] and "a download of" in " ".join(remote["notes"])
    assert remote["ranks"][0]["weights_bytes"] == plan(scratch).ranks[0].weights_bytes
    assert sorted(size for size in hub.weight_bytes if size != 8) == sorted(header_bytes(scratch))
    assert hub.tokens == {"127.0.0.1": "Bearer hf_secret", "localhost": None}

    cut, gone = sorted(scratch.glob("*.safetensors"))[:2]
    cut.write_bytes(cut.read_bytes()[:-1])
    assert "cut short" in firstlight("plan", "acme/tiny", "--port=0", env=env).stdout
    gone.unlink()
    assert "not on the Hub" in firstlight("plan", "acme/tiny", "--port=0", env=env).stdout


def test_a_download_must_fit_on_the_disk(tmp_path):
    folder, free = tmp_path / "model/snapshots" / COMMIT, shutil.disk_usage(tmp_path).free
    folder.mkdir(parents=True)
    Source(folder, "acme/tiny", {"model.safetensors": free // 2}).check_disk()
    with pytest.raises(FirstlightError, match="HF_HOME"):
        Source(folder, "acme/tiny", {"a": free, "b": free}).check_disk()


@pytest.mark.parametrize(
    ("offline", "words"), [("0", "no such model on the Hub"), ("1", "download failed")]
)
def test_an_unknown_name(hub, offline, words):
    result = firstlight("serve", "acme/typo", "--port=0", env=hub.env | {"HF_HUB_OFFLINE": offline})
    assert result.returncode == 2 and words in result.stderr and "Traceback" not in result.stderr
