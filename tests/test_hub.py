"""Models by name, against a Hub of our own on loopback."""

import os
import shutil
import sys
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file

from firstlight import LLM, FirstlightError, LoRARequest, plan
from firstlight.checkpoint import Folder, HubAccess
from firstlight.executor.node_probe import describe_node
from firstlight.settings import Settings
from firstlight.startup import prepare
from tests.support.checkpoints import edit_json, write_checkpoint
from tests.support.hub import COMMIT, running_hub
from tests.support.servers import client_of, firstlight, serving, succeeds

NAME, TOKEN = "acme/tiny", "hf_secret"
HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture
def hub(scratch, tmp_path, monkeypatch):
    """For this process and its children. Here, the client does not wait between its tries."""
    (scratch / "pytorch_model.bin").write_bytes(b"never wanted")
    (scratch / "chat_template.jinja").write_text("from the file")
    with running_hub() as hub:
        hub.folders[NAME] = scratch
        hub.snapshot = tmp_path / "hf/hub/models--acme--tiny/snapshots" / COMMIT
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "hf/token"))
        monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=id))
        huggingface_hub.close_session()
        yield hub
        huggingface_hub.close_session()


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def chat_prompt(llm):
    return llm.chat(HELLO, use_tqdm=False)[0].prompt


def header_bytes(folder):
    return [8 + int.from_bytes(f.read_bytes()[:8], "little") for f in folder.glob("*.safetensors")]


def test_serving_by_name_when_every_request_is_throttled_once(hub, tmp_path):
    hub.throttles, hub.token = True, TOKEN
    with serving(NAME, "--hf-token", TOKEN) as server:
        reply = client_of(server.url).chat.completions.create(
            model=NAME, messages=HELLO, max_tokens=3, extra_body={"ignore_eos": True}
        )
    assert reply.usage.completion_tokens == 3 and TOKEN not in server.log
    assert any(asked for *_, asked in hub.throttled) and hub.store_tokens == {None}
    assert all(NAME in path and "pytorch_model" not in path for path in hub.requests)

    hub.requests.clear()
    script = f"import firstlight, sys; firstlight.LLM({NAME!r}); print(list(sys.modules))"
    assert "huggingface_hub" not in succeeds([sys.executable, "-c", script])
    assert hub.requests == []
    assert not huggingface_hub.scan_cache_dir(tmp_path / "hf/hub").warnings


@pytest.mark.parametrize(
    ("change", "words"), [({"model_type": "gemma3"}, "gemma3"), ({"hidden_size": 48}, "shape")]
)
def test_weights_are_not_downloaded_for_a_model_that_cannot_run(
    hub, scratch, refused, change, words
):
    edit_json(scratch / "config.json", **change)
    assert words in str(refused(NAME))
    assert hub.weight_bytes == [8, *header_bytes(scratch)]


def test_a_plan_reads_only_headers(hub, scratch, refused):
    (scratch / "model.safetensors").unlink()
    write_checkpoint(scratch, shard="100KB")
    remote = plan(NAME)
    assert remote.ok and "a download of" in " ".join(remote.notes)
    assert remote.ranks[0].weights_bytes == plan(scratch).ranks[0].weights_bytes
    assert sorted(size for size in hub.weight_bytes if size != 8) == sorted(header_bytes(scratch))
    hub.ignores_ranges = True
    assert plan(NAME).notes == remote.notes

    cut, gone = sorted(scratch.glob("*.safetensors"))[:2]
    cut.write_bytes(cut.read_bytes()[:-1])
    assert cut.name in refused(NAME)["truncated-file"]
    gone.unlink()
    assert gone.name in refused(NAME)["missing-file"]


@pytest.mark.parametrize("where", ["/main", "/config.json", "/model.safetensors"])
@pytest.mark.parametrize(
    ("failure", "code", "advice"),
    [
        ((403, "", "Your token lacks a scope"), "download-failed", "--hf-token"),
        ((429, "", "Slow down"), "download-failed", "Try again"),
        ((503, "", "Down for a while"), "download-failed", "Try again"),
        ((403, "GatedRepo", "Your request awaits review"), "model-not-found", "Accept its terms"),
    ],
)
def test_a_refusal_keeps_the_hubs_reason(hub, refused, where, failure, code, advice):
    hub.failures[where] = failure
    text = refused(NAME)[code]
    assert failure[2] in text and advice in text and "disk" not in text


def test_what_is_not_there(hub, scratch, refused, go_offline):
    assert "no such model on the Hub" in refused("acme/typo")["model-not-found"]
    assert "--revision" in refused(NAME, revision="v2")["model-not-found"]
    blocked = scratch / "config.json/cache"
    assert "--download-dir" in refused(NAME, download_dir=blocked)["download-failed"]
    (scratch / "model.safetensors").unlink()
    assert "pytorch_model.bin" in refused(NAME)["no-weights"]
    go_offline()
    assert "HF_HUB_OFFLINE" in refused("acme/typo")["model-not-found"]


def test_a_partial_cache_is_completed_or_refused(hub, scratch, refused, go_offline):
    (scratch / "added_tokens.json").write_text("{}")
    LLM(NAME)
    (hub.snapshot / "chat_template.jinja").unlink()
    assert chat_prompt(LLM(NAME)) == "from the file"
    go_offline()
    (hub.snapshot / "added_tokens.json").unlink()
    assert plan(NAME).ok and "lacks added_tokens.json" in plan(NAME).notes[0]
    (hub.snapshot / "chat_template.jinja").unlink()
    text = refused(NAME)["download-failed"]
    assert "chat_template.jinja" in text and f"name {hub.snapshot}." in text
    assert plan(hub.snapshot).ok


def test_a_cache_that_another_program_filled(hub, tmp_path, monkeypatch):
    cache = tmp_path / "hf/hub"
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download(NAME, name, cache_dir=cache)
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        verdict = plan(NAME)
        assert verdict.ok and "unchecked" in verdict.notes[0]
    assert chat_prompt(LLM(NAME)) == "from the file"


@pytest.mark.skipif(huggingface_hub.__version__ < "2", reason="it keeps no list of files")
def test_what_hf_download_fetched_needs_no_network(hub, tmp_path):
    huggingface_hub.snapshot_download(NAME, cache_dir=tmp_path / "hf/hub")
    hub.requests.clear()
    assert plan(NAME).ok and hub.requests == []


def test_one_weights_file_under_another_name(hub, scratch):
    (scratch / "model.safetensors").rename(scratch / "gptq_model-4bit-128g.safetensors")
    (scratch / "consolidated.safetensors").write_bytes(b"never wanted")
    assert chat_prompt(LLM(NAME)) == "from the file"
    assert not any("consolidated" in path for path in hub.requests)


def test_the_folder_and_the_token_reach_every_download(hub, scratch, tmp_path):
    adapter = hub.folders["acme/planned"] = hub.folders["acme/asked"] = tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text('{"lora_alpha": 1}')
    (adapter / "chat_template.jinja").write_text("tuned")
    names = (f"base_model.model.model.layers.0.self_attn.q_proj.lora_{s}.weight" for s in "AB")
    tensors = dict(zip(names, [torch.ones(1, 96), torch.ones(96, 1)], strict=True))
    save_file(tensors, adapter / "adapter_model.safetensors")
    hub.folders["acme/words"] = hub.folders["acme/node"] = scratch
    hub.token, folder = TOKEN, tmp_path / "elsewhere"

    options = {"model": NAME, "tokenizer": "acme/words", "download_dir": folder, "hf_token": TOKEN}
    options |= {"enable_lora": True, "lora_modules": ["planned=acme/planned"]}
    startup = prepare(Settings.read(options))
    assert startup.template_for(LoRARequest("asked", 1, "acme/asked"), False).source == "tuned"
    assert COMMIT in describe_node("127.0.0.1", "acme/node", None, HubAccess(folder, TOKEN), 0)
    kept = {path.name.removeprefix("models--acme--") for path in folder.glob("models--*")}
    assert kept == {"tiny", "words", "planned", "asked", "node"}
    assert not (tmp_path / "hf/hub").exists()
    assert not list(folder.glob("*words/snapshots/*/*.safetensors"))


def test_a_suggested_command_does_not_show_the_token(hub):
    result = firstlight("plan", NAME, "--port=0", "--hf-token", TOKEN, "--max-model-len=99999")
    assert "firstlight serve" in result.stdout and TOKEN not in result.stdout + result.stderr


def test_modelscope_is_never_passed_over_in_silence(hub, scratch, refused, monkeypatch):
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    assert f"modelscope download {NAME} --local-dir ./tiny" in refused(NAME)["bad-option"]
    assert hub.requests == [] and plan(scratch).ok


def test_a_download_must_fit_on_the_disk(tmp_path):
    folder, free = tmp_path / "model/snapshots" / COMMIT, shutil.disk_usage(tmp_path).free
    folder.mkdir(parents=True)
    Folder(folder, to_fetch={"model.safetensors": free // 2}).check_disk()
    with pytest.raises(FirstlightError, match="--download-dir"):
        Folder(folder, to_fetch={"a": free, "b": free}).check_disk()
