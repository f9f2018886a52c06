"""vLLM's options that are not Firstlight's own: renamed, without effect, or refused."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from firstlight.settings import values
from firstlight.settings.option import Option


@dataclass(frozen=True)
class Renamed(Option):
    """Its help is the option that it now goes by."""

    means: Callable[[Any], Mapping[str, Any]] = dict


@dataclass(frozen=True)
class Refused(Option):
    """Its help says what to do instead. A `harmless` value asks for nothing, and is accepted."""

    harmless: tuple[str, ...] = ()


def _grammar_config(value: Any) -> dict[str, Any]:
    config = values.json_object(value)
    if not config.keys() <= {"backend", "disable_fallback", *_GRAMMAR_KEYS}:
        raise ValueError(f"an object with only backend, {' or '.join(_GRAMMAR_KEYS)}")
    return {key: config[key] for key in _GRAMMAR_KEYS if key in config}


_GRAMMAR_KEYS = ("disable_any_whitespace", "reasoning_parser")

RENAMED_OPTIONS: dict[str, Renamed] = {
    "disable_log_requests": Renamed(
        values.boolean, "--no-enable-log-requests", means=lambda v: {"enable_log_requests": not v}
    ),
    "worker_use_ray": Renamed(
        values.boolean,
        "--distributed-executor-backend ray",
        means=lambda v: {"distributed_executor_backend": "ray"} if v else {},
    ),
    "rope_scaling": Renamed(
        values.json_object, "--hf-overrides", means=lambda v: {"hf_overrides": {"rope_scaling": v}}
    ),
    "rope_theta": Renamed(
        values.positive, "--hf-overrides", means=lambda v: {"hf_overrides": {"rope_theta": v}}
    ),
    "structured_outputs_config": Renamed(
        _grammar_config, "--disable-any-whitespace and --reasoning-parser"
    ),
    "guided_decoding_disable_any_whitespace": Renamed(
        values.boolean, "--disable-any-whitespace", means=lambda v: {"disable_any_whitespace": v}
    ),
}


def _inert(read: values.Reader, reason: str, *names: str) -> dict[str, Option]:
    return dict.fromkeys(names, Option(read, reason))


_SWITCH, _ANY = values.boolean, values.anything
# They cannot change an answer here. Each says why.
INERT_OPTIONS: dict[str, Option] = {
    **_inert(_SWITCH, "code in a checkpoint is never run", "trust_remote_code"),
    **_inert(_SWITCH, "long prompts are always chunked", "enable_chunked_prefill"),
    **_inert(values.integer(1), "the kernels fix the size of a cache block", "block_size"),
    **_inert(_ANY, "a preempted request is recomputed, not swapped out", "swap_space"),
    **_inert(
        _SWITCH, "tool calls are parsed whenever there is a parser", "enable_auto_tool_choice"
    ),
    **_inert(_SWITCH, "reasoning is parsed whenever there is a parser", "enable_reasoning"),
    **_inert(_SWITCH, "the engine can always sleep", "enable_sleep_mode"),
    **_inert(_ANY, "weights always travel over gloo", "weight_transfer_config"),
    **_inert(_SWITCH, "usage always has them", "enable_prompt_tokens_details"),
    **_inert(_ANY, "grammars always run on llguidance", "guided_decoding_backend"),
    **_inert(_ANY, "adapters are read from disk when they are needed", "max_cpu_loras"),
    **_inert(_ANY, "nothing is compiled", "compilation_config", "optimization_level"),
    **_inert(
        _SWITCH,
        "it tunes vLLM's internals",
        "async_scheduling",
        "disable_cascade_attn",
        "disable_custom_all_reduce",
        "disable_frontend_multiprocessing",
        "disable_uvicorn_access_log",
        "use_v2_block_manager",
    ),
    **_inert(
        _ANY,
        "it tunes vLLM's internals",
        "api_server_count",
        "attention_backend",
        "max_seq_len_to_capture",
        "mm_encoder_tp_mode",
        "mm_processor_cache_gb",
        "model_impl",
        "num_scheduler_steps",
    ),
}


def _refused(instead: str, *harmless: str) -> Refused:
    return Refused(_ANY, instead, harmless=harmless)


_GENERATES = "Leave it out: Firstlight only generates text."
REFUSED_OPTIONS: dict[str, Refused] = {
    "chat_template_content_format": _refused(
        "Leave it out: content goes as parts wherever the template or a picture needs that.",
        "auto",
        "string",
    ),
    "cpu_offload_gb": _refused("Use --quantization, or more cards.", "0", "0.0"),
    "data_parallel_size": _refused("Start that many servers behind a load balancer.", "1"),
    "kv_transfer_config": _refused("Leave it out: a cache stays with its engine."),
    "num_gpu_blocks_override": _refused("Size the cache with --kv-cache-memory-bytes."),
    "speculative_model": _refused("Leave it out: drafts come from a request's own text."),
    "skip_tokenizer_init": _refused("Leave it out, and send token ids.", "False"),
    "task": _refused(_GENERATES, "auto", "generate"),
    "runner": _refused(_GENERATES, "auto", "generate"),
    "convert": _refused(_GENERATES, "auto", "none"),
    "tokenizer_mode": _refused("Leave it out: tokenizer.json is read.", "auto", "hf"),
}
