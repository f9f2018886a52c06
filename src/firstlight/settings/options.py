"""Every option, declared once. The command line and `LLM(...)` both read this table."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from firstlight.errors import Problem, Problems, show
from firstlight.settings import values
from firstlight.settings.option import Option, Spell, salvage_options
from firstlight.settings.speculation import read_config
from firstlight.settings.vllm import INERT_OPTIONS, REFUSED_OPTIONS, RENAMED_OPTIONS

MAX_RANKS = 1024
MAX_LORA_RANK = 1024
_TOOL_PARSERS = ("hermes", "llama3_json", "mistral", "qwen3_coder", "qwen3_xml")
_LOG_LEVELS = ("critical", "error", "warning", "info", "debug", "trace")


def _option(default: Any, read: values.Reader, help: str, *, secret: bool = False) -> Any:
    return field(default=default, repr=not secret, metadata={"option": Option(read, help, secret)})


@dataclass(frozen=True)
class Settings:
    """None means that the user left the choice to the planner."""

    model: str = _option("", values.text, "A folder, or a model's name on the Hugging Face Hub.")
    revision: str | None = _option(None, values.text, "The Hub branch, tag or commit to use.")
    tokenizer: str | None = _option(
        None, values.text, "A folder or Hub name to take the tokenizer and chat template from."
    )
    tokenizer_revision: str | None = _option(None, values.text, "The revision of --tokenizer.")
    download_dir: str | None = _option(
        None, values.text, "The folder that downloads are cached in. Default: the Hub's own cache."
    )
    hf_token: str | None = _option(
        None, values.hub_token, "An access token for the Hub. Also HF_TOKEN.", secret=True
    )
    hf_overrides: Mapping[str, Any] | None = _option(
        None, values.json_object, "JSON whose fields replace those of config.json."
    )
    load_format: str = _option(
        "auto",
        values.choice("auto", "dummy", safetensors="auto"),
        "auto, safetensors, or dummy for random weights.",
    )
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
    speculation: bool | None = _option(
        None,
        values.boolean,
        "Check several tokens a step where the output repeats the request's text. Default: on "
        "with the cpu backend, where it changes no bit.",
    )
    speculative_config: Mapping[str, Any] | None = _option(
        None, read_config, 'Tunes that, as {"method": "ngram", "num_speculative_tokens": 5}.'
    )
    enforce_eager: bool = _option(False, values.boolean, "On a GPU, capture no CUDA graphs.")
    language_model_only: bool = _option(False, values.boolean, "Leave a vision tower out.")
    limit_mm_per_prompt: Mapping[str, int] | None = _option(
        None, values.media_limits, 'The most media in a prompt. {"image": 0} leaves a tower out.'
    )
    mm_processor_kwargs: Mapping[str, Any] | None = _option(
        None, values.json_object, 'How pictures are scaled, such as {"max_pixels": 1000000}.'
    )
    allowed_local_media_path: str | None = _option(
        None, values.text, "A folder whose pictures requests may name by file: URL."
    )
    allowed_media_domains: tuple[str, ...] = _option(
        (), values.texts, "The only hosts that pictures are fetched from. Default: public ones."
    )
    backend: str = _option(
        "auto",
        values.choice("auto", "cpu", "cuda", "reference"),
        "cpu, cuda, or reference for plain PyTorch. auto is cuda if a GPU and that extra are here.",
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
        "Threads for each rank's kernels. Default: its share of the physical cores.",
    )
    seed: int = _option(
        0, values.integer(-(2**63), 2**64 - 1), "Seeds the requests that bring no seed."
    )
    max_logprobs: int = _option(
        20, values.integer(-1), "The most logprobs that a request may ask for; -1 for no limit."
    )
    logprobs_mode: str = _option(
        "raw_logprobs",
        values.choice("raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"),
        "raw_logprobs, or processed_logprobs for after penalties, temperature and filters; or the "
        "same with logits.",
    )
    generation_config: str = _option(
        "auto",
        values.choice("auto", "vllm"),
        "auto takes sampling defaults from the model's generation_config.json; vllm does not.",
    )
    override_generation_config: Mapping[str, Any] | None = _option(
        None, values.json_object, 'Sampling defaults above the model\'s, as {"temperature": 0.5}.'
    )
    chat_template: str | None = _option(
        None, values.text, "A Jinja chat template, or its file, in place of the model's own."
    )
    default_chat_template_kwargs: Mapping[str, Any] | None = _option(
        None, values.json_object, "The template's variables, where a request does not set them."
    )
    trust_request_chat_template: bool = _option(
        False, values.boolean, "Let a request bring its own template. Only for trusted clients."
    )
    tool_call_parser: str | None = _option(
        None,
        values.choice(*_TOOL_PARSERS, "none"),
        f"{', '.join(_TOOL_PARSERS)} or none. Default: the one that the chat template implies.",
    )
    reasoning_parser: str | None = _option(
        None,
        values.choice("qwen3", "deepseek_r1", "none"),
        "qwen3, deepseek_r1 or none. Default: the one that the chat template implies.",
    )
    disable_any_whitespace: bool = _option(
        False,
        values.boolean,
        "Constrained JSON gets one space after a comma or colon, and no other.",
    )
    enable_lora: bool = _option(False, values.boolean, "Make room for LoRA adapters.")
    lora_modules: tuple[values.NamedPath, ...] = _option(
        (), values.named_paths, "Adapters, each as name=path. A request names one as its model."
    )
    max_loras: int | None = _option(
        None,
        values.integer(1, 1024),
        "The most adapters in one step. Default: those of --lora-modules, up to 8; or 4.",
    )
    max_lora_rank: int | None = _option(
        None,
        values.integer(1, MAX_LORA_RANK),
        "The highest rank of an adapter. Default: that of --lora-modules; or 16.",
    )
    served_model_name: tuple[str, ...] = _option(
        (), values.texts, "The names that requests may give as their model. Default: MODEL."
    )
    host: str = _option("127.0.0.1", values.text, "The address to listen on.")
    port: int = _option(8000, values.integer(0, 65535), "The port; 0 takes any free one.")
    api_key: tuple[str, ...] = _option(
        (), values.api_keys, "Requests must bear one of these. Also VLLM_API_KEY.", secret=True
    )
    allowed_origins: tuple[str, ...] = _option(
        (), values.origins, 'The web pages that may call the server, such as ["*"].'
    )
    max_queued_requests: int = _option(
        4096, values.integer(0), "With this many outputs waiting to run, a request gets a 429."
    )
    request_memory_bytes: int | None = _option(
        None,
        values.integer(2**24, 2**50),
        "What requests in flight may hold together, such as 2G: bodies, images and replies. "
        "Default: the plan chooses.",
    )
    read_timeout: float = _option(
        30, values.positive, "Seconds that a client may stall while it sends or receives."
    )
    strict_request_fields: bool = _option(
        False, values.boolean, "Refuse a request with an unknown field, which is otherwise logged."
    )
    stall_timeout: float = _option(
        60, values.positive, "Seconds without progress, while there is work, that fail /health."
    )
    shutdown_timeout: int = _option(
        300, values.integer(0), "Seconds that requests in flight get to finish after SIGTERM."
    )
    enable_force_include_usage: bool = _option(
        False, values.boolean, "Put usage in every chunk of every stream."
    )
    enable_log_requests: bool = _option(
        False, values.boolean, "Log each request's id, sizes and outcome, but never its text."
    )
    disable_log_stats: bool = _option(
        False, values.boolean, "Leave out the periodic line of throughput, queue and cache."
    )
    uvicorn_log_level: str = _option(
        "warning", values.choice(*_LOG_LEVELS), "At info and below, each HTTP request is logged."
    )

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

    @property
    def max_images(self) -> int:
        return (self.limit_mm_per_prompt or {}).get("image", 999)

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.served_model_name or (self.model,)

    @classmethod
    def salvage(cls, given: Mapping[str, Any], spell: Spell = str) -> tuple[Settings, Problems]:
        """Keeps what can be read, so that the plan's other checks can still be made."""
        accepted, problems = salvage_options(given, EVERY_OPTION, spell)
        for name in [name for name in accepted if name in RENAMED_OPTIONS]:
            meant, more = salvage_options(
                RENAMED_OPTIONS[name].means(accepted[name]), OPTIONS, spell
            )
            problems.extend(more)
            for new, value in meant.items():
                both = isinstance(value, dict) and new in accepted
                accepted[new] = value | accepted[new] if both else accepted.get(new, value)
        for name in [name for name in accepted if name in REFUSED_OPTIONS]:
            option = REFUSED_OPTIONS[name]
            if str(accepted[name]) not in option.harmless:
                what, found = f"Firstlight does not support {spell(name)}", show(accepted.pop(name))
                expected = " or ".join(option.harmless) or "no such option"
                problems.extend(
                    [Problem("unsupported-option", what, found, expected, option.help, {})]
                )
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

EVERY_OPTION: dict[str, Option] = {**OPTIONS, **RENAMED_OPTIONS, **INERT_OPTIONS, **REFUSED_OPTIONS}
