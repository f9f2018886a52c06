"""Firstlight with each dependency at its lower bound. `make test-lowest` installs them."""

import json
import os
import re
import shutil
from importlib import metadata
from pathlib import Path

import httpx
import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from firstlight import _native
from tests.support import servers, vision
from tests.support.hub import running_hub
from tests.support.servers import client_of, serving, succeeds

pytestmark = pytest.mark.own_environment

ROOT = Path(__file__).parent.parent
LOWEST = ROOT / "build/lowest"
PYTHON = str(LOWEST / "bin/python")
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def env(tmp_path, monkeypatch):
    """The source, with the extension that is already built, and nothing else of this venv's."""
    package = shutil.copytree(ROOT / "src/firstlight", tmp_path / "path/firstlight")
    shutil.copy(_native.__file__, package)
    monkeypatch.setattr(servers, "COMMAND", [PYTHON, "-m", "firstlight"])
    own = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    own |= {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    return own | {"PYTHONPATH": str(package.parent), "NO_PROXY": "127.0.0.1,localhost"}


def test_each_dependency_is_at_its_lower_bound():
    declared = re.search(r"(?ms)^dependencies = \[(.*?)^]", (ROOT / "pyproject.toml").read_text())
    path = list(map(str, LOWEST.glob("lib/*/site-packages")))
    for requirement in map(Requirement, re.findall(r'"(.*?)"', declared[1])):
        [bound] = [own.version for own in requirement.specifier if own.operator == ">="]
        [installed] = metadata.distributions(name=requirement.name, path=path)
        assert Version(installed.version) == Version(bound), requirement


def test_a_server_of_a_model_from_the_hub(seeing, env, tmp_path):
    config = tmp_path / "flags.yaml"
    config.write_text("max-model-len: 512\napi-key: key\nallowed-origins: [https://a.example]")
    with running_hub() as hub:
        hub.folders["acme/tiny"] = seeing("qwen3_vl")
        with serving("acme/tiny", "--config", config, env=env | {"HF_ENDPOINT": hub.url}) as server:
            client = client_of(server.url, "key")

            def chat(messages=HELLO, **fields):
                fields = {"model": "acme/tiny", "max_tokens": 24, "seed": 1} | fields
                return client.chat.completions.create(messages=messages, **fields)

            plain = chat()
            pieces = [chunk.choices[0].delta.content or "" for chunk in chat(stream=True)]
            assert "".join(pieces) == plain.choices[0].message.content != ""
            shape = {"type": "json_schema", "json_schema": {"schema": {"enum": [[1], [2]]}}}
            assert json.loads(chat(response_format=shape).choices[0].message.content) in ([1], [2])
            for kind in ("PNG", "JPEG", "WEBP"):
                image = vision.part(vision.file_of(vision.image(64, 48), kind))
                assert chat(vision.asking(image)).usage.prompt_tokens > plain.usage.prompt_tokens

            headers = {"Authorization": "Bearer key", "Origin": "https://a.example"}
            with httpx.Client(base_url=server.url, headers=headers, trust_env=False) as http:
                metrics = http.get("/metrics")
                assert "vllm:generation_tokens_total" in metrics.text
                assert metrics.headers["access-control-allow-origin"] == "https://a.example"
                assert "/v1/completions" in http.get("/openapi.json").json()["paths"]
                assert http.post("/v1/completions", json={"prompt": 1.5}).status_code == 400
                assert http.get("/nowhere").status_code == 404
                assert http.get("/v1/models", headers={"Authorization": "no"}).status_code == 401


def test_a_script_a_batch_and_an_export(tiny, env, tmp_path):
    script = f"""
import firstlight, pynvml
llm = firstlight.LLM({str(tiny)!r})
ids = llm.get_tokenizer().encode("the lazy dog", max_length=2)
print(len(llm.generate(ids, firstlight.SamplingParams(ignore_eos=True))[0].outputs[0].token_ids))
"""
    assert succeeds([PYTHON, "-c", script], env=env) == "16\n"
    exported, asked, answered = (tmp_path / name for name in ("int8", "in.jsonl", "out.jsonl"))
    succeeds([*servers.COMMAND, "export", tiny, "-q", "int8", "-o", exported], env=env)
    body = {"messages": HELLO, "max_tokens": 2}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
    asked.write_text(json.dumps(line))
    succeeds([*servers.COMMAND, "run-batch", exported, "-i", asked, "-o", answered], env=env)
    assert json.loads(answered.read_text())["response"]["status_code"] == 200
