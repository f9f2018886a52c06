"""Reads a command line in the spellings that vLLM accepts."""

from __future__ import annotations

import json
import logging
import os
import re
import textwrap
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from firstlight.checkpoint.config import parse_object
from firstlight.errors import refusal, show
from firstlight.settings import EVERY_OPTION, flag_name, values
from firstlight.settings.option import Option, opposites

logger = logging.getLogger("firstlight")

CONFIG = {"config": Option(values.text, "A YAML file of flags. The command line wins over it.")}
SHORT = {
    "-q": "--quantization",
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpn": "--data-parallel-rank",
    "-dpr": "--data-parallel-start-rank",
    "-dpl": "--data-parallel-size-local",
    "-dpa": "--data-parallel-address",
    "-dpp": "--data-parallel-rpc-port",
    "-dpb": "--data-parallel-backend",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpe": "--data-parallel-external-lb",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-O": "--optimization-level",
    "-cc": "--compilation-config",
    "-sc": "--speculative-config",
    "-ac": "--attention-config",
    "-dc": "--diffusion-config",
    "-asc": "--api-server-count",
}
# The options of version 0.1. A prefix that named one of them then still does.
_FIRST_OPTIONS = """
    allowed_local_media_path allowed_media_domains allowed_origins api_key api_server_count
    async_scheduling attention_backend backend block_size chat_template chat_template_content_format
    compilation_config convert cpu_isa cpu_offload_gb cpu_threads data_parallel_size
    default_chat_template_kwargs disable_any_whitespace disable_cascade_attn
    disable_custom_all_reduce disable_frontend_multiprocessing disable_log_requests
    disable_log_stats disable_uvicorn_access_log distributed_executor_backend dtype
    enable_auto_tool_choice enable_chunked_prefill enable_expert_parallel enable_force_include_usage
    enable_log_requests enable_lora enable_prefix_caching enable_prompt_tokens_details
    enable_reasoning enable_sleep_mode enforce_eager generation_config gpu_memory_utilization
    guided_decoding_backend guided_decoding_disable_any_whitespace hf_overrides host kv_cache_dtype
    kv_cache_memory_bytes kv_transfer_config language_model_only limit_mm_per_prompt load_format
    logprobs_mode lora_modules max_cpu_loras max_logprobs max_lora_rank max_loras max_model_len
    max_num_batched_tokens max_num_seqs max_queued_requests max_seq_len_to_capture
    mm_encoder_tp_mode mm_processor_cache_gb mm_processor_kwargs model model_impl
    num_gpu_blocks_override num_scheduler_steps optimization_level override_generation_config
    pipeline_parallel_size port quantization quantize_activations reasoning_parser revision
    rope_scaling rope_theta runner seed served_model_name shutdown_timeout skip_tokenizer_init
    speculation speculative_config speculative_model stall_timeout structured_outputs_config
    swap_space task tensor_parallel_size tokenizer tokenizer_mode tokenizer_revision
    tool_call_parser trust_remote_code trust_request_chat_template use_v2_block_manager
    uvicorn_log_level weight_transfer_config worker_use_ray
""".split()  # noqa: SIM905
SEVERAL = (values.texts, values.api_keys, values.named_paths, values.several)
_MAX_DOTS = 32
OPTIONS_VARIABLE = "FIRSTLIGHT_OPTIONS"


def is_flag(word: str) -> bool:
    return re.match(r"--|-[A-Za-z]", word) is not None


def _resolve(name: str, known: Collection[str]) -> str:
    """Takes an unambiguous prefix for the whole name."""
    matches = [other for other in known if other.startswith(name)]
    later = {*EVERY_OPTION, "host_memory"}  # the commands' other options are all as old
    matches = [m for m in matches if m in _FIRST_OPTIONS or m not in later] or matches
    return matches[0] if name not in known and len(matches) == 1 else name


def _option_named(typed: str, options: Mapping[str, Option]) -> tuple[str, bool]:
    """The option that was meant, and whether it is a switch that is being turned off."""
    typed = typed.replace("-", "_")
    if typed not in options and (switch := opposites(options).get(typed)):
        return switch, True
    name, negated = _resolve(typed, options), _resolve(typed.removeprefix("no_"), options)
    is_switch = negated in options and options[negated].read is values.boolean
    return (negated, True) if name not in options and is_switch else (name, False)


def with_key(earlier: Any, keys: Sequence[str], text: str) -> dict[str, Any]:
    """--x.a.b 1 sets {"a": {"b": 1}}, and --x.a+ b,c appends to a list."""
    whole = dict(earlier) if isinstance(earlier, Mapping) else {}
    key = keys[0].removesuffix("+")
    if len(keys) > 1:
        whole[key] = with_key(whole.get(key), keys[1:], text)
    elif key != keys[0]:
        items = whole[key] if isinstance(whole.get(key), list) else []
        whole[key] = items + list(map(_as_json, str(text).split(",")))
    else:
        whole[key] = _as_json(text)
    return whole


def _as_json(text: Any) -> Any:
    try:
        return json.loads({"True": "true", "False": "false"}.get(text, text))
    except (TypeError, ValueError, RecursionError):
        return text


def _set(given: dict[str, Any], name: str, value: Any) -> None:
    if name in given:
        logger.warning("%s is given more than once. The last one counts.", show(flag_name(name)))
    given[name] = value


def read_flags(
    words: Sequence[str],
    options: Mapping[str, Option],
    positional: str | None = None,
    short: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """The text given for each option. Unknown ones are kept, to be refused with the rest."""
    given: dict[str, Any] = {}
    rest = [re.sub(r"^-O(?=\d$)", "-O=", word) for word in reversed(words)]
    while rest:
        word = rest.pop()
        if not is_flag(word):
            if positional is None or positional in given:
                raise refusal(
                    "stray-argument",
                    "This word belongs to no option",
                    found=show(word),
                    expected="an option, such as --port 8000",
                    fix="Put its option before it, or quote a value that has spaces.",
                )
            given[positional] = word
            continue
        flag, has_value, text = word.partition("=")
        flag, *keys = flag.split(".", _MAX_DOTS)
        flag = (short or {}).get(flag, flag)
        name, negated = _option_named(flag[2:], options) if flag[:2] == "--" else (flag, False)
        read = options[name].read if name in options else None
        value: Any = text
        if read is values.boolean and not has_value:
            value = rest.pop() if rest and rest[-1].lower() in ("true", "false") else True
        elif not has_value:
            taken: list[str] = []
            while rest and not is_flag(rest[-1]) and (read in SEVERAL or not taken):
                taken.append(rest.pop())
            value = taken if len(taken) > 1 else next(iter(taken), values.NO_VALUE)
        if keys:
            given[name] = with_key(_as_json(given.get(name)), keys, value)
        else:
            _set(given, name, _opposite(value) if negated else value)
    return given


def _opposite(value: Any) -> Any:
    try:
        return not values.boolean(value)
    except ValueError:
        return value


def read_engine_flags(
    words: Sequence[str],
    more: Mapping[str, Option] | None = None,
    short: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """With those of any --config file beneath them."""
    options = {**EVERY_OPTION, **(more or {})}
    given = read_flags(words, options | CONFIG, "model", {**SHORT, **(short or {})})
    if "config" not in given:
        return given
    from firstlight.flags.config_file import read_config_file

    in_file: dict[str, Any] = {}
    for key, value in read_config_file(Path(os.path.expanduser(str(given.pop("config"))))):
        name, negated = _option_named(key.removeprefix("--"), options)
        _set(in_file, name, _opposite(value) if negated else value)
    return in_file | given


def inherited_options() -> dict[str, Any]:
    """Those of a `firstlight as-vllm` that this process runs under."""
    return parse_object(Path(OPTIONS_VARIABLE), os.environ.get(OPTIONS_VARIABLE) or "{}")


def from_environment() -> dict[str, Any]:
    """Flags win over these."""
    return inherited_options() | from_variables(os.environ)


def from_variables(variables: Mapping[str, str]) -> dict[str, Any]:
    """The options that vLLM's variables stand for."""
    given = {}
    if key := variables.get("VLLM_API_KEY"):
        given["api_key"] = key
    if (gib := variables.get("VLLM_CPU_KVCACHE_SPACE", "")) not in ("", "0"):
        given["kv_cache_memory_bytes"] = f"{gib}G"
    return given


def describe_flags(options: Iterable[tuple[str, Option]], defaults: object = None) -> str:
    lines = []
    for name, option in options:
        switch = option.read is values.boolean
        usage = f"{flag_name(name)}, {flag_name('no_' + name)}" if switch else flag_name(name)
        lines.append(f"  {usage}")
        text = option.help + default_note(getattr(defaults, name, None))
        lines += textwrap.wrap(text, 80, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)


def default_note(default: object) -> str:
    is_unset = default is None or default is False or default in ("", ())
    text = " ".join(default) if isinstance(default, tuple) else str(default).lower()
    return "" if is_unset else f" Default: {text}."
