"""`firstlight export`, against PEFT's merge and transformers' loader."""

import errno
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from firstlight import LLM, plan
from firstlight.cli.main import main
from firstlight.exporter import files
from firstlight.exporter.schemes import to_float8
from tests.support import quantized, vision
from tests.support.checkpoints import copy_checkpoint, edit_json, edit_tensors, write_checkpoint
from tests.support.hub import running_hub
from tests.support.runs import all_logprobs, logprobs_of, random_tokens
from tests.support.servers import client_of, firstlight, serving

TOKENS = random_tokens(24)
EXACT = {"dtype": "float32", "quantize_activations": False, "max_model_len": 128}
BLOCKS = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
BLOCK_EXPERTS = BLOCKS | {"moe_intermediate_size": 256, "num_experts": 4, "num_experts_per_tok": 2}


@pytest.fixture
def export(tmp_path, capsys):
    def run(model, *flags, to="out", status=0):
        previous = signal.getsignal(signal.SIGTERM)
        result = main(["export", *map(str, (model, *flags, "--output", tmp_path / to))])
        signal.signal(signal.SIGTERM, previous)
        run.said = " ".join(capsys.readouterr().err.split())
        assert result == status, run.said
        return tmp_path / to

    return run


def load(folder):
    is_vision = "vision_config" in (folder / "config.json").read_text()
    kind = (
        transformers.AutoModelForImageTextToText if is_vision else transformers.AutoModelForCausalLM
    )
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model


def theirs(model):
    with torch.no_grad():
        return model.eval()(torch.tensor([TOKENS])).logits[0].float().log_softmax(-1).numpy()


def ours(folder):
    return all_logprobs(folder, TOKENS, 1, **EXACT)[1]


def tensors_in(folder):
    return {n: t for file in folder.glob("*.safetensors") for n, t in load_file(file).items()}


def adapt(base, folder, **config):
    """An adapter with random changes, and the logprobs that PEFT gives with it."""
    torch.manual_seed(1)
    model = peft.get_peft_model(load(base), peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | config))
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.data += torch.randn_like(parameter) * 0.05
    model.save_pretrained(folder)
    return folder, theirs(model)


FUSED = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
ADAPTERS = {
    "rslora": ("llama", {}, {"target_modules": "all-linear", "use_rslora": True}),
    "patterns": (
        "qwen2",
        {},
        {
            "rank_pattern": {"q_proj": 2},
            "alpha_pattern": {r"1\.self_attn\.v_proj": 20},
            "bias": "all",
        },
    ),
    "saved": ("llama", {}, {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "tied table": ("llama", {"tie_word_embeddings": True}, {"target_modules": ["embed_tokens"]}),
    "tied head": ("llama", {"tie_word_embeddings": True}, {"target_modules": ["lm_head"]}),
    "tied and saved": (
        "llama",
        {"tie_word_embeddings": True},
        {"modules_to_save": ["embed_tokens"]},
    ),
    "kept tied": (
        "llama",
        {"tie_word_embeddings": True},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "experts": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40},
        {"target_parameters": FUSED, "alpha_pattern": {"experts.down_proj": 9}},
    ),
    "square experts": (
        "mixtral",
        {"num_local_experts": 4, "intermediate_size": 48},
        {"target_modules": [], "target_parameters": [FUSED[0], "mlp.gate.weight"]},
    ),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ADAPTERS)
def test_a_merge_gives_what_peft_does(tmp_path, export, name):
    model_type, config, lora = ADAPTERS[name]
    base = write_checkpoint(tmp_path / "base", model_type, torch.float32, **config)
    adapter, expected = adapt(base, tmp_path / "adapter", **lora)
    merged = export(base, "--lora", adapter)
    for logprobs in (ours(merged), theirs(load(merged))):
        np.testing.assert_allclose(logprobs, expected, atol=2e-4)
    assert np.abs(ours(base) - expected).max() > 0.05


def test_experts_from_an_older_peft_with_their_axes_swapped(tmp_path, export):
    model_type, config, lora = ADAPTERS["experts"]
    base = write_checkpoint(tmp_path / "base", model_type, torch.float32, **config)
    adapter, expected = adapt(base, tmp_path / "adapter", **lora)
    tensors = load_file(adapter / "adapter_model.safetensors")
    for a in [name for name in tensors if "experts" in name and "lora_A" in name]:
        b = a.replace("lora_A", "lora_B")
        swapped = (tensors[b].T.unflatten(0, (4, 4)), tensors[a].unflatten(0, (4, 4)))
        tensors[a], tensors[b] = (own.transpose(0, 1).flatten(0, 1) for own in swapped)
        tensors[a], tensors[b] = tensors[a].contiguous(), tensors[b].T.contiguous()
    save_file(tensors, adapter / "adapter_model.safetensors")
    np.testing.assert_allclose(ours(export(base, "--lora", adapter)), expected, atol=2e-4)


@pytest.mark.parametrize(("kind", "error"), [("fp8", 0.03), ("int8", 0.01), ("int4", 0.09)])
@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", BLOCKS | {"tie_word_embeddings": True}),
        ("qwen2", {}),
        ("qwen3_moe", BLOCK_EXPERTS),
        ("qwen3_vl", BLOCKS | {"head_dim": 32, "num_key_value_heads": 4}),
        ("mixtral", BLOCKS),
    ],
)
def test_transformers_loads_each_kind_and_agrees(tmp_path, export, model_type, config, kind, error):
    if "vl" in model_type:
        base = vision.write_vision_model(tmp_path / "base", model_type, text=config)
    else:
        base = write_checkpoint(tmp_path / "base", model_type, torch.float32, **config)
    folder = export(base, "--quantization", kind)
    reported = float(re.search(r"at worst ([\d.]+)%", export.said)[1]) / 100
    assert error / 2 < reported < error
    logprobs = ours(folder)
    np.testing.assert_allclose(theirs(load(folder)), logprobs, atol=5e-4)
    assert 0 < quantized.typical_error(logprobs, ours(base)) < 5 * error


@pytest.mark.parametrize("model_type", ["qwen3_vl_moe", "granitemoe"])
def test_fused_fp8_experts_which_transformers_cannot_widen_on_a_cpu(tmp_path, export, model_type):
    sizes = {"head_dim": 32, "num_key_value_heads": 4}
    if "vl" in model_type:
        base = vision.write_vision_model(tmp_path / "base", model_type, text=BLOCK_EXPERTS | sizes)
    else:
        base = write_checkpoint(tmp_path / "base", model_type, torch.float32, **BLOCKS | sizes)
    folder = export(base, "--quantization", "fp8")
    logprobs = ours(folder)

    def widen(tensors):
        for name in [name for name in tensors if "scale" in name and tensors[name].ndim == 3]:
            scales = tensors.pop(name).repeat_interleave(128, 1).repeat_interleave(128, 2)
            tensors[name[: -len("_scale_inv")]] = (
                tensors[name[: -len("_scale_inv")]].float() * scales
            )

    edit_tensors(folder, widen)
    np.testing.assert_allclose(theirs(load(folder)), logprobs, atol=5e-4)
    assert quantized.typical_error(ours(export(base, "-q", "int8", to="int8")), ours(base)) < 0.1


def test_float8_is_rounded_as_torch_does():
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16).float().nan_to_num()
    expected = values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    assert np.array_equal(to_float8(values.numpy()), expected)


@pytest.mark.parametrize("name", ["granite-moe", "mixtral", "qwen2-moe", "deepseek-v3"])
def test_the_publishers_layout_is_restored(tmp_path, export, variant, name, monkeypatch):
    monkeypatch.setattr(files, "SHARD_BYTES", 200_000)
    odd = copy_checkpoint(variant(name), tmp_path / "odd")
    transformers.AutoModelForCausalLM.from_pretrained(odd).save_pretrained(
        odd, save_original_format=False
    )
    restored, expected = tensors_in(export(odd)), tensors_in(variant(name))
    assert tensors_in(odd).keys() != restored.keys() == expected.keys()
    assert all(torch.equal(restored[name], expected[name]) for name in expected)
    assert (tmp_path / "out/model.safetensors.index.json").exists()


@pytest.mark.parametrize(
    "name", ["awq-moe", "gptq-actorder-dense", "ct-fp8-channel-granitemoe", "fused"]
)
def test_stored_codes_are_kept_or_widened(tmp_path, export, name):
    if name == "fused":
        base, _ = quantized.fused_fp8_experts(tmp_path, (0, 2, 1))
    else:
        base, _ = quantized.producers_checkpoint(name, tmp_path)
    first, kept, again = (
        all_logprobs(folder, quantized.TOKENS, 1, **EXACT)[1]
        for folder in (base, export(base), export(base, "-q", "int8", to="again"))
    )
    assert np.array_equal(first, kept) and quantized.typical_error(again, first) < 0.05


@pytest.mark.parametrize("key", ["quantization_config", "compression_config"])
def test_a_label_that_the_tensors_contradict_is_dropped(scratch, export, key):
    edit_json(scratch / "config.json", **{key: {"quant_method": "bitsandbytes"}})
    assert key not in (export(scratch) / "config.json").read_text()
    assert "no tensor is quantised" in export.said


def test_from_a_fine_tune_to_an_answer_about_an_image(tmp_path, export):
    sizes = BLOCK_EXPERTS | {"head_dim": 32, "num_key_value_heads": 4, "num_hidden_layers": 2}
    base = vision.write_vision_model(tmp_path / "base", "qwen3_vl_moe", torch.bfloat16, text=sizes)
    image = vision.image(56, 40)
    messages = vision.asking(vision.part(vision.file_of(image)))
    llm = LLM(base, max_model_len=128)
    prompt = llm.chat(messages, use_tqdm=False)[0].prompt_token_ids
    answer = llm.get_tokenizer().encode(" the lazy dog</s>")

    linears = ["q_proj", "v_proj", "o_proj", "qkv", "linear_fc1", "linear_fc2", "patch_embed.proj"]
    config = peft.LoraConfig(r=4, lora_alpha=16, target_modules=linears, target_parameters=FUSED)
    model = peft.get_peft_model(vision.load(base), config)
    given = vision.inputs(base, prompt + answer, [image])
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 3e-3)
    for _ in range(12):
        model(**given, labels=torch.tensor([[-100] * len(prompt) + answer])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path / "adapter")

    broken = export(base, "--quantization", "fp8", to="broken")
    edit_tensors(
        broken, lambda t: t.update({name: t[name][0] for name in t if ".experts." in name})
    )
    [problem] = plan(broken).problems
    command = re.search(r"`firstlight (export .*?)`", problem.fix)[1]
    places = {"BASE": base, "ADAPTER": tmp_path / "adapter", "DIR": tmp_path / "fp8"}
    script = "import sys; from firstlight.cli.main import main; "
    script += "sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    words = [places.get(word, word) for word in shlex.split(command)]
    subprocess.run([sys.executable, "-c", script, *words], check=True)
    experts = tensors_in(tmp_path / "fp8")["model.language_model.layers.0.mlp.experts.gate_up_proj"]
    assert (experts.dtype, experts.shape) == (torch.float8_e4m3fn, (4, 128, 512))

    flags = "--tensor-parallel-size 2 --gpu-memory-utilization 0.85 --max-model-len 8096"
    with serving(tmp_path / "fp8", *flags.split(), "--max-logprobs=-1") as server:
        [choice] = (
            client_of(server.url)
            .chat.completions.create(
                model=str(tmp_path / "fp8"),
                messages=messages,
                temperature=0,
                logprobs=True,
                top_logprobs=320,
                extra_body={"return_tokens_as_token_ids": True},
            )
            .choices
        )
    assert choice.message.content == " the lazy dog"
    rows = [
        sorted(own.top_logprobs, key=lambda t: int(t.token[9:])) for own in choice.logprobs.content
    ]
    served = np.array([[token.logprob for token in row] for row in rows])

    def distance(other):
        truth = vision.true_logprobs(base, prompt + answer, [image], other.eval())
        return np.abs(served - truth[-len(answer) :]).mean()

    assert distance(model) < 0.1 * distance(vision.load(base))

    exact = export(base, "--lora", tmp_path / "adapter", to="merged")
    tokens, merged = logprobs_of(
        LLM(exact, max_logprobs=-1, **EXACT), vision.prompt_with([image]), 1
    )
    assert (
        quantized.typical_error(merged, vision.true_logprobs(base, tokens, [image], model)) < 0.02
    )


def test_every_problem_is_found_before_anything_is_written(
    tiny, variant, tmp_path, export, monkeypatch
):
    adapter, _ = adapt(variant("qwen3"), tmp_path / "adapter")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/notes.txt").write_text("mine")
    export(tiny, "--lora", adapter, status=2)
    assert "[adapter-mismatch]" in export.said and "'notes.txt'" in export.said
    before = {path: path.stat().st_mtime_ns for path in tiny.iterdir()}
    for output in (tiny, tiny / "config.json", tiny / "config.json/x"):
        export(tiny, to=output, status=2)
        assert "[bad-output]" in export.said
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    export(tiny, to="new", status=2)
    assert "[disk-full]" in export.said
    assert {path: path.stat().st_mtime_ns for path in tiny.iterdir()} == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "out"]


def test_a_diverged_adapter_leaves_nothing(tiny, tmp_path, export):
    adapter, _ = adapt(tiny, tmp_path / "adapter")
    file = adapter / "adapter_model.safetensors"
    save_file({name: tensor * torch.nan for name, tensor in load_file(file).items()}, file)
    export(tiny, "--lora", adapter, status=2)
    assert "diverged" in export.said and [path.name for path in tmp_path.iterdir()] == ["adapter"]


@pytest.fixture(scope="module")
def bare_adapter(tiny, tmp_path_factory):
    return adapt(tiny, tmp_path_factory.mktemp("adapter"))[0]


@pytest.fixture
def adapter(bare_adapter, scratch, tmp_path):
    """For `scratch`."""
    folder = shutil.copytree(bare_adapter, tmp_path / "adapter")
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(scratch))
    return folder


def put_template(folder, place, text):
    config = folder / "tokenizer_config.json"
    if place == "file":
        (folder / "chat_template.jinja").write_text(text)
    elif place == "files":
        put_template(folder, "file", text)
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(f"{text} with tools")
    elif place == "config":
        edit_json(config, chat_template=text)
    elif place == "list":
        named = {"default": text, "tool_use": f"{text} with tools"}
        edit_json(config, chat_template=[{"name": n, "template": t} for n, t in named.items()])


@pytest.mark.parametrize("base_place", ["config", "files", "list"])
@pytest.mark.parametrize("place", ["config", "file", "list", None])
def test_a_template_that_was_saved_with_the_adapter_wins(
    scratch, adapter, export, base_place, place
):
    edit_json(scratch / "tokenizer_config.json", chat_template=..., eos_token="</s>")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(scratch / name, adapter)
    put_template(scratch, base_place, "base")
    put_template(adapter, place, "tuned")
    merged = export(scratch, "--lora", adapter)
    assert ("The base model's differs" in export.said) == bool(place)
    llm, messages = LLM(merged, max_model_len=64), [{"role": "user", "content": "a"}]
    for tools in (None, [{"type": "function", "function": {"name": "f"}}]):
        before, after = (
            transformers.PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template(
                messages, tools=tools, tokenize=False
            )
            for folder in (adapter if place else scratch, merged)
        )
        assert before.startswith("tuned" if place else "base")
        assert before == after == llm.chat(messages, tools=tools, use_tqdm=False)[0].prompt


@pytest.mark.parametrize("has_vocabulary", [True, False])
def test_no_file_of_the_bases_overrides_the_adapters(scratch, adapter, export, has_vocabulary):
    if has_vocabulary:
        shutil.copy(scratch / "tokenizer.json", adapter)
    (adapter / "tokenizer_config.json").write_text('{"eos_token": "<s>"}')
    (adapter / "preprocessor_config.json").write_text('{"size": 1}')
    (scratch / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    (scratch / "processor_config.json").write_text('{"image_processor": {"size": 2}}')
    (scratch / "tokenizer.model").write_text("an older vocabulary")
    merged = export(scratch, "--lora", adapter)
    assert transformers.PreTrainedTokenizerFast.from_pretrained(merged).eos_token == "<s>"
    assert (merged / "tokenizer.model").exists() != has_vocabulary
    assert [path.name for path in merged.glob("*processor*")] == ["preprocessor_config.json"]
    for name in ("special_tokens_map.json", "processor_config.json"):
        assert f"Not used: the base model's {name}" in export.said


def test_the_generation_config_is_the_one_that_peft_users_get(scratch, adapter, export):
    edit_json(scratch / "generation_config.json", max_new_tokens=5)
    (adapter / "generation_config.json").write_text('{"max_new_tokens": 9}')
    merged = LLM(export(scratch, "--lora", adapter), max_model_len=64)
    for kind in (peft.AutoPeftModelForCausalLM, transformers.AutoModelForCausalLM):
        assert kind.from_pretrained(adapter).generation_config.max_new_tokens == 5
    assert merged.get_default_sampling_params().max_tokens == 5
    assert "the adapter's, which differs" in export.said


def test_a_gated_model_and_its_adapter_come_from_the_hub(scratch, adapter, tmp_path):
    (adapter / "chat_template.jinja").write_text("tuned")
    with running_hub() as hub:
        hub.folders, hub.token = {"acme/base": scratch, "acme/tuned": adapter}, "hf_secret"
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "unused"), "NO_PROXY": "*"}
        env = os.environ | env | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "0"}
        flags = [
            "--hf-token",
            hub.token,
            "--download-dir",
            tmp_path / "kept",
            "--lora",
            "acme/tuned",
        ]
        result = firstlight("export", "acme/base", *flags, "-o", tmp_path / "out", env=env)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "out/chat_template.jinja").read_text() == "tuned"
    assert len(list(tmp_path.glob("kept/models--*"))) == 2


@pytest.fixture
def midway(monkeypatch):
    """Acts while an export holds one of its first windows of rows."""

    def arrange(act):
        write, calls = files.write_weights, iter(range(10**6))
        monkeypatch.setattr(
            files,
            "write_weights",
            lambda folder, pieces, _: write(folder, pieces, lambda _: next(calls) == 2 and act()),
        )

    return arrange


@pytest.mark.parametrize(
    ("number", "code", "cause"),
    [
        (errno.ENOSPC, "disk-full", "a full disk"),
        (errno.EDQUOT, "disk-full", "a disk quota"),
        (errno.EFBIG, "disk-full", "the size of one file"),
        (errno.EIO, "bad-output", "Check that disk"),
    ],
)
def test_a_disk_that_fails_is_named(tiny, tmp_path, export, midway, number, code, cause):
    def fail():
        raise OSError(number, os.strerror(number))

    midway(fail)
    export(tiny, status=2)
    assert f"[{code}]" in export.said and cause in export.said and "--output" not in export.said
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["model/model", "adapter/adapter_model"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda path: os.truncate(path, 100), "is cut short"),
        (os.unlink, "cannot be read"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4] + bytes(4)), "changed while"),
    ],
)
def test_a_source_that_changes_is_named(
    scratch, adapter, tmp_path, export, midway, name, change, cause
):
    midway(lambda: change(tmp_path / f"{name}.safetensors"))
    export(scratch, "--lora", adapter, status=2)
    assert f"{name}.safetensors {cause}" in export.said and "--output" not in export.said
    assert sorted(os.listdir(tmp_path)) == ["adapter", "model"]


@pytest.mark.parametrize("flags", [[], ["-q", "int8"]])
def test_rows_that_were_read_outlive_their_file(scratch, tmp_path, flags):
    """Were they mapped, touching them would be a bus error, or a write's "bad address"."""
    script = """
import os, sys, numpy
from firstlight.cli.main import main
def cut(*given, view=numpy.frombuffer, **more):
    rows = view(*given, **more)
    if rows.size == 96 * 96:
        os.truncate(sys.argv[1] + "/model.safetensors", 0)
    return rows
numpy.frombuffer = cut
sys.exit(main(["export", *sys.argv[1:]]))
"""
    command = [sys.executable, "-c", script, scratch, "-o", tmp_path / "out", *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2 and "[truncated-file]" in result.stderr


@pytest.mark.parametrize("exists", [False, True])
def test_killed_halfway_it_leaves_nothing_that_looks_complete(tiny, tmp_path, export, exists):
    if exists:
        (tmp_path / "out").mkdir()
    script = f"""
import os
from firstlight.exporter.export import Export, Settings
calls = iter(range(100))
export = Export(Settings({str(tiny)!r}), {str(tmp_path / "out")!r}, None, "int8")
export.run(lambda _: next(calls) < 9 or os.kill(os.getpid(), 9))
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    [left] = (path for path in tmp_path.rglob("*") if path.is_file())
    assert left.parent.name.startswith(".") and (tmp_path / "out").exists() == exists
    assert plan(export(tiny)).ok and not list(tmp_path.rglob(".*"))


def test_two_exports_do_not_share_a_folder(tiny, tmp_path, export):
    with files.appearing(tmp_path / "out") as staging:
        (staging / "config.json").write_text("{}")
        export(tiny, status=2)
    assert (
        "another export" in export.said
        and json.loads((tmp_path / "out/config.json").read_text()) == {}
    )
