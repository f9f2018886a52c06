"""Every option, declared once. The command line and `LLM(...)` both read this table."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from firstlight.errors import Problems, show, suggestion
from firstlight.settings import values


@dataclass(frozen=True)
class Option:
    read: values.Reader
    help: str


def _option(default: Any, read: values.Reader, help: str) -> Any:
    return field(default=default, metadata={"option": Option(read, help)})


def flag_name(name: str) -> str:
    return name if name.startswith("-") else "--" + name.replace("_", "-")


def read_options(
    given: Mapping[str, Any], options: Mapping[str, Option], spell: Callable[[str], str]
) -> dict[str, Any]:
    """Checks every value at once. `spell` writes a name as the user would have."""
    problems = Problems()
    accepted: dict[str, Any] = {}
    for name, value in given.items():
        if name not in options:
            problems.add(
                "unknown-option",
                "Firstlight has no such option",
                found=show(spell(name)),
                expected="an option that --help lists",
                fix=suggestion(spell(name), map(spell, options)).strip() or "Remove it.",
            )
        elif value is not None:
            try:
                accepted[name] = options[name].read(value)
            except ValueError as error:
                problems.add(
                    "bad-option",
                    f"{spell(name)} cannot take this value",
                    found="no value" if value == "" else show(value),
                    expected=str(error),
                    fix=f"Correct {spell(name)}, or leave it out.",
                )
    problems.raise_any()
    return accepted


@dataclass(frozen=True)
class Settings:
    """None means that the user left the choice to the planner."""

    model: str = _option("", values.text, "A folder, or a model's name on the Hugging Face Hub.")
    revision: str | None = _option(None, values.text, "The Hub branch, tag or commit to use.")
    dtype: str = _option(
        "auto",
        values.choice("auto", "bfloat16", "float16", "float32", half="float16", float="float32"),
        "How weights and the cache are stored: bfloat16, float16 (half), float32 (float), or "
        "auto for the checkpoint's own type.",
    )
    quantization: str | None = _option(
        None,
        values.quantization,
        "int8, int4 or fp8 quantises a 16-bit checkpoint as it loads. A stored format needs no "
        "flag, but vLLM's names for it are accepted. Also -q.",
    )
    quantize_activations: bool = _option(
        True, values.boolean, "Round activations to integers for integer weights, which is faster."
    )
    kv_cache_dtype: str = _option(
        "auto",
        values.choice("auto", "bfloat16", "float16", "fp8", fp8_e4m3="fp8"),
        "How the cache is stored: bfloat16, float16, fp8 (fp8_e4m3), or auto to follow --dtype.",
    )
    max_model_len: int | None = _option(
        None,
        values.length_or_auto,
        "The most tokens in a prompt and its output together. Default: the longest that the "
        "model allows and memory holds.",
    )
    max_num_seqs: int = _option(256, values.integer(1), "The most sequences that run at once.")
    max_num_batched_tokens: int | None = _option(
        None,
        values.integer(1),
        "The most tokens computed in one step. Default: 2048, or fewer where memory is short.",
    )
    gpu_memory_utilization: float | None = _option(
        None,
        values.share,
        "The share of the device's total memory to use; of RAM, on a CPU. Default: what is free.",
    )
    kv_cache_memory_bytes: int | None = _option(
        None,
        values.integer(1, 2**50),
        "The size of the cache, such as 4G. It overrides the share above.",
    )
    enable_prefix_caching: bool = _option(
        True, values.boolean, "Reuse the cache of prompts that begin alike."
    )
    backend: str = _option(
        "auto",
        values.choice("auto", "cpu", "reference"),
        "cpu (which auto picks) runs the SIMD kernels; reference runs plain PyTorch.",
    )
    cpu_isa: str = _option(
        "auto",
        values.choice("auto", "avx512bf16", "avx512", "avx2", "neondot", "neon", "scalar"),
        "The kernels' instruction set: avx512bf16, avx512, avx2, neondot, neon, scalar, or auto "
        "for the best that the processor has.",
    )
    cpu_threads: int | None = _option(
        None,
        values.integer(1, 4096),
        "Threads for the kernels. Default: one for each physical core that this process may use.",
    )
    seed: int = _option(
        0, values.integer(-(2**63), 2**64 - 1), "Seeds the requests that bring no seed."
    )
    max_logprobs: int = _option(
        20, values.integer(-1), "The most logprobs that a request may ask for; -1 for no limit."
    )
    generation_config: str = _option(
        "auto",
        values.choice("auto", "vllm"),
        "auto takes sampling defaults from the model's generation_config.json; vllm does not.",
    )
    chat_template: str | None = _option(
        None, values.text, "A Jinja chat template, or its file, in place of the model's own."
    )
    served_model_name: tuple[str, ...] = _option(
        (), values.texts, "The names that requests may give as their model. Default: MODEL."
    )
    host: str = _option("127.0.0.1", values.text, "The address to listen on.")
    port: int = _option(8000, values.integer(0, 65535), "The port; 0 takes any free one.")

    # The inert options that were given, for the plan to mention.
    ignored: tuple[str, ...] = ()

    @classmethod
    def read(cls, given: Mapping[str, Any], spell: Callable[[str], str] = str) -> Settings:
        problems = Problems()
        with problems.gather():
            accepted = read_options(given, OPTIONS | INERT_OPTIONS, spell)
        if given.get("model") is None:
            problems.add(
                "no-model",
                "No model was named",
                found="none",
                expected="a folder or a Hub name",
                fix="Name one, such as HuggingFaceTB/SmolLM2-135M-Instruct.",
            )
        problems.raise_any()
        honoured = {name: value for name, value in accepted.items() if name in OPTIONS}
        return cls(**honoured, ignored=tuple(name for name in accepted if name in INERT_OPTIONS))


OPTIONS: dict[str, Option] = {f.name: f.metadata["option"] for f in fields(Settings) if f.metadata}

# vLLM's options that cannot change an answer here. Each says why.
INERT_OPTIONS: dict[str, Option] = {
    "trust_remote_code": Option(values.boolean, "code in a checkpoint is never run"),
    "enforce_eager": Option(values.boolean, "nothing is compiled or captured"),
    "enable_chunked_prefill": Option(values.boolean, "long prompts are always chunked"),
    "block_size": Option(values.integer(1), "the kernels fix the size of a cache block"),
    "swap_space": Option(str, "a preempted request is recomputed, not swapped out"),
    "disable_log_stats": Option(values.boolean, "no statistics are logged"),
}
