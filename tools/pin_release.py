"""Records a release's public surface, and has it write the files that must always open.

    RELEASE/.venv/bin/python -m tools.pin_release RELEASE

RELEASE is a checkout of the release, installed with the development packages. Run this from the
root of the repository. It writes tests/fixtures/release/VERSION, for tests/test_release.py.
"""

import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers

import firstlight
from tests import release_probes as probes
from tests.support.checkpoints import edit_json, write_checkpoint

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
SMALL |= {"num_hidden_layers": 1, "num_key_value_heads": 1, "tie_word_embeddings": True}
BLOCKS = SMALL | {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 1}
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% if think %}<think>{% endif %}{% endif %}"
)
CONFIG = """\
# Each kind of value, and each spelling of a key.
model: exports/plain
max-model-len: 1k
served-model-name: [tiny, default]
dtype: float32
seed: 0123
max_logprobs: 7
kv-cache-memory-bytes: 1M
--reasoning-parser: qwen3
tool-call-parser: hermes
enable-prefix-caching: false
no-speculation: true
trust-remote-code: true
trust-request-chat-template: true
override-generation-config:
  temperature: 0
lora-modules:
  - tuned=adapter
"""

# The command line

SHORT = {
    "--quantization": "-q",
    "--tensor-parallel-size": "-tp",
    "--pipeline-parallel-size": "-pp",
    "--data-parallel-size": "-dp",
    "--enable-expert-parallel": "-ep",
    "--optimization-level": "-O",
    "--compilation-config": "-cc",
    "--input-file": "-i",
    "--output-file": "-o",
    "--output": "-o",
    "--quick": "-q",
}
VALUES = ["true", "False", "0", "1", "2", "-1", "0.5", "1024", "32k", "4G", "1.5GiB", "{}", "auto"]
PHRASES = [
    ["as-vllm", "--served-model-name", "a", "b"],
    ["as-vllm", "--api-key", "a", "b"],
    ["as-vllm", "--lora-modules", "a=b", '{"name": "c", "path": "d"}'],
    ["as-vllm", "--allowed-origins", '["*"]'],
    ["as-vllm", "--limit-mm-per-prompt", "image=2,video=0"],
    ["as-vllm", "--limit-mm-per-prompt", '{"image": {"count": 2}}'],
    ["as-vllm", "--limit-mm-per-prompt.image", "2"],
    ["as-vllm", "--hf-overrides.a.b", "1", "--hf-overrides.c+", "d,e"],
    ["as-vllm", "--speculative-config", '{"method": "ngram", "num_speculative_tokens": 5}'],
    ["as-vllm", "--structured-outputs-config", '{"backend": "auto", "reasoning_parser": "qwen3"}'],
    ["as-vllm", "--compilation-config", '{"level": 3}'],
    ["as-vllm", "-O3"],
    ["as-vllm", "--swap-space", "4"],
]


def spellings(command, flag):
    """The shortest abbreviation from which every longer one works, and then the other forms."""
    shortest = flag
    while len(shortest) > 3 and probes.all_mean(flag, command, shortest[:-1]):
        shortest = shortest[:-1]
    others = {"--" + flag[2:].replace("-", "_"), SHORT.get(flag, flag)} - {flag}
    return [shortest, *(word for word in sorted(others) if probes.all_mean(flag, command, word))]


def values_of(command, flag, row):
    """Tries common values, and each word that the docs or a complaint has for the flag."""

    def takes(*words):
        return not probes.faults_in(command, flag, *words)

    if flag == "--gpu":
        cards = " ".join(probes.response_to(command, flag, "?").split())
        found = re.search(r"expected: (.*?) fix:", cards[cards.index("[unknown-gpu]") :])[1]
        return [[card] for card in found.split(", ")]
    if takes("any text"):
        return []
    words = re.findall(r"\w[\w.-]*\w|\w", row + probes.response_to(command, flag, "?"))
    return [[]] * takes() + [[word] for word in dict.fromkeys(VALUES + words) if takes(word)]


def command_line(checkout):
    rows = dict(re.findall(r"(?m)^\| `(--[\w-]+)` (.*)", (checkout / "docs/flags.md").read_text()))
    commands = re.findall(r"(?m)^  ([\w-]+) ", probes.run_here("--help")[1])
    flags, values = {}, list(PHRASES)
    for command in commands:
        own = re.findall(r"(?m)^  (--[\w-]+)", probes.run_here(command, "--help")[1])
        takes_serves = command not in ("export", "chat")
        names = dict.fromkeys([*(rows if takes_serves else ()), *own])
        names = [*names, *(f"--no-{name[2:]}" for name in names)]
        known = [n for n in names if "unknown-option" not in probes.faults_in(command, f"{n}=")]
        flags[command] = {flag: spellings(command, flag) for flag in known}
        # as-vllm reads serve's flags, and acts on none of them.
        for flag in known if command == "as-vllm" else own * (command != "serve"):
            if flag != "--config":
                found = values_of(command, flag, rows.get(flag, ""))
                values += [[command, flag, *words] for words in found]
    assert not any(probes.faults_in(*words) for words in values)
    return {"flags": flags, "values": values}


def shim():
    listing = "import json, vllm; print(json.dumps(vllm._MODULES))"
    table = json.loads(probes.succeeds([*probes.COMMAND, "as-vllm", sys.executable, "-c", listing]))
    modules, unusable = {}, []
    for name, words in table.items():
        module = f"vllm.{name}".rstrip(".")
        modules[module] = words.replace("!", "").split()
        unusable += [f"{module}.{word[1:]}" for word in words.split() if word[0] == "!"]
    modules["vllm"].append("__version__")
    facts = probes.shim_surface(modules)
    kept = {n: v for n, v in facts.items() if n.rpartition(".")[0] not in unusable}
    return {"shim_modules": modules, "shim": kept | dict.fromkeys(unusable)}


# HTTP

CHAT, COMPLETE = "POST /v1/chat/completions", "POST /v1/completions"
MESSAGES = [{"role": "user", "content": "the fox"}]
BASES = {
    CHAT: {"messages": MESSAGES, "max_tokens": 2},
    COMPLETE: {"prompt": "the fox", "max_tokens": 2},
    "POST /tokenize": {"messages": MESSAGES},
    "POST /detokenize": {"tokens": [5]},
}
SAMPLES = {"boolean": [True, False], "integer": [-1, 0, 1, "1"], "number": [0, 0.5, 1]}
SAMPLES |= {"array": [[], ["a"], [5], [[5]]], "object": [{}], "string": []}
SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
SCHEMA["additionalProperties"] = False
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
# What a schema's types do not suggest, and fields that are taken though no schema lists them.
FIELD_VALUES = [
    *(("model", name) for name in ("tiny", "default", "tuned")),
    ("stop", "a"),
    ("logit_bias", {"5": 1}),
    ("cache_salt", "a"),
    ("truncation_side", "right"),
    ("response_format", {"type": "text"}),
    ("response_format", {"type": "json_object"}),
    ("response_format", {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}),
    *(("structured_outputs", {k: v}) for k, v in (("json", SCHEMA), ("regex", "a+"))),
    ("structured_outputs", {"choice": ["a"]}),
    *(("guided_json", value) for value in (SCHEMA, json.dumps(SCHEMA))),
    ("guided_regex", "a+"),
    ("guided_grammar", 'root ::= "a"'),
    ("chat_template", "{{ messages[0].content }}"),
    ("reasoning_effort", "low"),
    ("tools", TOOLS),
    *(("tool_choice", word) for word in ("none", "auto")),
    ("messages", [{"role": "user", "content": [{"type": "text", "text": "a"}]}]),
    *((name, "a") for name in ("user", "safety_identifier", "prompt_cache_key", "request_id")),
    *(("metadata", {"a": "b"}), ("store", False), ("service_tier", "auto"), ("best_of", 1)),
    *(("suffix", ""), ("use_beam_search", False), ("length_penalty", 1), ("priority", 0)),
    *(("bad_words", []), ("spaces_between_special_tokens", True)),
    ("guided_decoding_backend", "guidance"),
]


def samples_of(schema):
    inner = [sample for own in schema.get("anyOf", ()) for sample in samples_of(own)]
    return SAMPLES.get(schema.get("type"), []) + inner


def field_values(server, schemas):
    accepted = {}
    for route, base in BASES.items():
        fields = schemas[route]["properties"]
        tried = [(name, value) for name in fields for value in samples_of(fields[name])]
        tried += [pair for pair in FIELD_VALUES if pair[0] in fields or "/v1/" in route]
        taken = [pair for pair in tried if server.send(route, base | dict([pair]))[0] == 200]
        accepted[route] = base, taken
    return accepted


def requests(routes):
    scored = {"return_token_ids": True, "prompt_logprobs": 1, "ignore_eos": True}
    chat = {"messages": MESSAGES, "max_tokens": 200}
    thinking = {"chat_template_kwargs": {"think": True}, "max_tokens": 3, "allowed_token_ids": [70]}
    generating = {
        "completion": (COMPLETE, BASES[COMPLETE] | scored | {"logprobs": 1, "echo": True}),
        "stopped": (COMPLETE, BASES[COMPLETE] | {"allowed_token_ids": [5], "stop_token_ids": [5]}),
        "chat": (CHAT, BASES[CHAT] | scored | {"logprobs": True, "top_logprobs": 1}),
        "reasoning": (CHAT, chat | thinking),
        "call": (
            CHAT,
            chat | {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
        ),
    }
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    actions = ["reset_prefix_cache", "reset_encoder_cache", "reset_mm_cache", "pause?mode=keep"]
    actions += ["resume", "sleep?level=1", "wake_up?tags=weights&tags=kv_cache", "ping"]
    actions += ["start_weight_update", "finish_weight_update"]
    return {
        **generating,
        **{f"{name} stream": (r, body | streaming) for name, (r, body) in generating.items()},
        "tokenize": ("POST /tokenize", {"prompt": "a", "return_token_strs": True}),
        "detokenize": ("POST /detokenize", {"tokens": [5]}),
        "bad field": (COMPLETE, {"prompt": "a", "n": 0}),
        "bad model": (COMPLETE, {"prompt": "a", "model": "other"}),
        "bad key": ("GET /v1/models", None, "other"),
        "bad route": ("GET /other",),
        **{r: (r,) for r in routes if r.startswith("GET") and r != "GET /openapi.json"},
        **{action: (f"POST /{action}",) for action in actions},
        "reload": ("POST /collective_rpc", {"method": "reload_weights"}),
    }


def http(folder):
    with probes.serving(folder) as server:
        schemas = server.schemas()
        asked = requests(schemas)
        fields = [probes.fields_of(schema, route) for route, schema in schemas.items()]
        cards = server.send("GET /v1/models")[1]["data"]
        return {
            "fields": set().union(*fields),
            "requests": asked,
            "replies": probes.replies(server, asked),
            "metrics": server.metrics(),
            "field_values": field_values(server, schemas),
            "models": [[card["id"], card["max_model_len"]] for card in cards],
            "model_config": server.send("GET /server_info")[1]["vllm_config"]["model_config"],
        }


# Stored files


def write_exports(folder, work):
    base = write_checkpoint(work / "base", **SMALL)
    edit_json(base / "tokenizer_config.json", chat_template=TEMPLATE)
    blocks = write_checkpoint(work / "blocks", **BLOCKS)
    experts = write_checkpoint(work / "experts", "mixtral", **SMALL, num_local_experts=2)
    for model in (base, blocks, experts):
        edit_json(model / "tokenizer.json")  # without its indentation

    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, init_lora_weights=False)
    tuned = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    tuned.save_pretrained(folder / "adapter")
    (folder / "adapter/README.md").unlink()
    edit_json(folder / "adapter/adapter_config.json", base_model_name_or_path="pinned/tiny")

    kinds = {
        "plain": [base],
        "merged": [base, "--lora", folder / "adapter"],
        "fp8-rows": [base, "-q", "fp8"],
        "fp8-blocks": [blocks, "-q", "fp8"],
        "int8": [base, "-q", "int8"],
        "int4": [base, "-q", "int4"],
        "int8-experts": [experts, "-q", "int8"],
    }
    for name, words in kinds.items():
        probes.succeeds([*probes.COMMAND, "export", *words, "-o", folder / "exports" / name])
    return {"logprobs": {name: probes.logprobs_from(folder / "exports" / name) for name in kinds}}


def write_batch(folder, work):
    """Each kind of row is on both sides of the cut, which falls in the middle of a row."""
    greedy = {"temperature": 0, "max_tokens": 6}
    lines = []
    for half in "ab":
        bodies = {
            "chat": (CHAT, greedy | {"messages": [{"role": "user", "content": f"café {half}"}]}),
            "text": (COMPLETE, greedy | {"prompt": f"the fox {half}", "n": 2}),
            "bad": (COMPLETE, {"prompt": half, "n": 0}),
        }
        for name, (route, body) in bodies.items():
            line = {"custom_id": f"{name}-{half}", "method": "POST", "url": route.split()[1]}
            lines.append(json.dumps(line | {"body": body}, ensure_ascii=False))
    (folder / "batch").mkdir()
    (folder / "batch/requests.jsonl").write_text("\n".join([*lines[:2], "", *lines[2:]]) + "\n")
    rows = probes.run_batch(folder, work / "whole.jsonl")
    written = (work / "whole.jsonl").read_bytes().splitlines(keepends=True)
    first = [text for text in written if json.loads(text)["custom_id"].endswith("-a")]
    torn = next(text for text in written if text not in first)[:90]
    (folder / "batch/half-done.jsonl").write_bytes(b"".join(first) + torn)
    return {"answers": probes.answers_in(rows), "batch_keys": probes.keys_of(rows)}


def as_text(value, depth=0):
    """JSON with a line for each fact."""
    is_table = isinstance(value, dict) and (depth < 2 or len(value) > 20)
    if is_table:
        lines = [f"{json.dumps(key)}: {as_text(own, depth + 1)}" for key, own in value.items()]
        return "{\n" + ",\n".join(lines) + "\n}"
    if isinstance(value, set) or (isinstance(value, list) and depth < 2):
        items = sorted(value) if isinstance(value, set) else value
        return "[\n" + ",\n".join(map(json.dumps, items)) + "\n]"
    return json.dumps(value)


def main(checkout):
    assert Path(firstlight.__file__).is_relative_to(checkout), "use the release's own Python"
    folder = Path("tests/fixtures/release", firstlight.__version__).absolute()
    folder.mkdir(parents=True)  # a release is pinned once
    try:
        (folder / "config.yaml").write_text(CONFIG)
        with tempfile.TemporaryDirectory() as work:
            pinned = write_exports(folder, Path(work)) | write_batch(folder, Path(work))
        problems = (checkout / "docs/problems.md").read_text()
        pinned |= {
            "python": probes.python_surface(folder / "exports/plain"),
            **shim(),
            **command_line(checkout),
            "plan": probes.plan_keys(folder / "exports/plain"),
            **http(folder),
            "codes": set(re.findall(r"(?m)^\| `([a-z-]+)` \|", problems)),
            "make_targets": probes.make_targets(checkout),
        }
        (folder / "pinned.json").write_text(as_text(pinned) + "\n")
    except BaseException:
        shutil.rmtree(folder)
        raise


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
