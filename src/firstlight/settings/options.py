"""Every option, declared once. The command line and `LLM(...)` both read this table."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from firstlight.errors import Problem, Problems, show, suggestion
from firstlight.settings import values

MAX_RANKS = 1024
# Writes an option's name as the user would have.
Spell = Callable[[str], str]


@dataclass(frozen=True)
class Option:
    read: values.Reader
    help: str


def _option(default: Any, read: values.Reader, help: str) -> Any:
    return field(default=default, metadata={"option": Option(read, help)})


def flag_name(name: str) -> str:
    return name if name.startswith("-") else "--" + name.replace("_", "-")


def _unknown(name: str, value: Any, options: Mapping[str, Option], spell: Spell) -> Problem:
    """A typo's value goes to the option that was meant, if that can take it."""
    hint = suggestion(spell(name), map(spell, options)).strip()
    meant = next((known for known in options if hint.endswith(f" {spell(known)}?")), None)
    changes: dict[str, Any] | None = {}
    if meant:
        read = options[meant].read
        try:
            changes = {meant: read(True if value == "" and read is values.boolean else value)}
        except ValueError:
            changes = None
    what, expected = "Firstlight has no such option", "an option that --help lists"
    return Problem(
        "unknown-option", what, show(spell(name)), expected, hint or "Remove it.", changes
    )


def _salvage(
    given: Mapping[str, Any], options: Mapping[str, Option], spell: Spell
) -> tuple[dict[str, Any], Problems]:
    accepted: dict[str, Any] = {}
    problems = []
    for name, value in given.items():
        if name not in options:
            problems.append(_unknown(name, value, options, spell))
        elif value is not None:
            try:
                accepted[name] = options[name].read(value)
            except ValueError as error:
                what = f"{spell(name)} cannot take this value"
                found = "no value" if isinstance(value, str) and not value else show(value)
                fix = f"Correct {spell(name)}, or leave it out."
                problems.append(Problem("bad-option", what, found, str(error), fix, {}))
    return accepted, Problems(problems)


def read_options(
    given: Mapping[str, Any], options: Mapping[str, Option], spell: Spell
) -> dict[str, Any]:
    """Checks every value at once."""
    accepted, problems = _salvage(given, options, spell)
    problems.raise_any()
    return accepted


@dataclass(frozen=True)
class Settings:
    """None means that the user left the choice to the planner."""

    model: str = _option("", values.text, "A folder, or a model's name on the Hugging Face Hub.")
    revision: str | None = _option(None, values.text, "The Hub branch, tag or commit to use.")
    tensor_parallel_size: int = _option(
        1, values.integer(1, MAX_RANKS), "How many ranks share each layer. Also -tp."
    )
    pipeline_parallel_size: int = _option(
        1, values.integer(1, MAX_RANKS), "How many stages the layers are dealt to. Also -pp."
    )
    enable_expert_parallel: bool = _option(
        False, values.boolean, "Deal whole experts to the ranks, not a slice of each."
    )
    distributed_executor_backend: str | None = _option(
        None,
        values.choice("uni", "mp", "ray", "external_launcher"),
        "Where the ranks live: uni, mp, ray or external_launcher.",
    )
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
    enforce_eager: bool = _option(
        False, values.boolean, "On a GPU, reserve no memory for CUDA graphs."
    )
    enable_sleep_mode: bool = _option(False, values.boolean, "Plan for a trainer that shares it.")
    language_model_only: bool = _option(False, values.boolean, "Leave a vision tower out.")
    limit_mm_per_prompt: Mapping[str, int] | None = _option(
        None, values.media_limits, 'The most media in a prompt. {"image": 0} leaves a tower out.'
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
    # The options that could not be read, and so are not among the above.
    rejected: tuple[str, ...] = ()

    @property
    def ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def wants_images(self) -> bool:
        return not self.language_model_only and (self.limit_mm_per_prompt or {}).get("image") != 0

    @classmethod
    def salvage(cls, given: Mapping[str, Any], spell: Spell = str) -> tuple[Settings, Problems]:
        """Keeps what can be read, so that the plan's other checks can still be made."""
        accepted, problems = _salvage(given, OPTIONS | INERT_OPTIONS, spell)
        if given.get("model") is None:
            problems.add(
                "no-model",
                "No model was named",
                found="none",
                expected="a folder or a Hub name",
                fix="Name one, such as HuggingFaceTB/SmolLM2-135M-Instruct.",
            )
        settings = cls(
            **{name: value for name, value in accepted.items() if name in OPTIONS},
            ignored=tuple(name for name in accepted if name in INERT_OPTIONS),
            rejected=tuple(n for n in given if n not in accepted and given[n] is not None),
        )
        return settings, problems

    @classmethod
    def read(cls, given: Mapping[str, Any], spell: Spell = str) -> Settings:
        settings, problems = cls.salvage(given, spell)
        problems.raise_any()
        return settings

    def changed(self, changes: Mapping[str, Any]) -> Settings:
        """A value of None restores its option's default."""
        new = {
            n: getattr(Settings, n) if v is None else v for n, v in changes.items() if n in OPTIONS
        }
        return replace(self, **new)


OPTIONS: dict[str, Option] = {f.name: f.metadata["option"] for f in fields(Settings) if f.metadata}

# vLLM's options that cannot change an answer here. Each says why.
INERT_OPTIONS: dict[str, Option] = {
    "trust_remote_code": Option(values.boolean, "code in a checkpoint is never run"),
    "disable_custom_all_reduce": Option(values.boolean, "there is no such kernel"),
    "enable_chunked_prefill": Option(values.boolean, "long prompts are always chunked"),
    "block_size": Option(values.integer(1), "the kernels fix the size of a cache block"),
    "swap_space": Option(str, "a preempted request is recomputed, not swapped out"),
    "disable_log_stats": Option(values.boolean, "no statistics are logged"),
}
