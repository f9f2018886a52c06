"""Request bodies. Each field is honoured, or refused by name."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, TypeVar

import msgspec

from firstlight.errors import Problem, RequestError, bad_field, show, suggestion
from firstlight.settings import SamplingParams

MAX_NESTING = 64
MAX_CHOICES = 8192

# They describe a request, and never change its answer.
_DESCRIPTIVE = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
    | {"request_id", "parallel_tool_calls", "include_reasoning"}
)
# Features that are not here, with the values that ask for none of it. Clients send those unasked.
_OFF: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "best_of": (1,),
    "suffix": ("",),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "bad_words": ([],),
    "priority": (0,),
    "spaces_between_special_tokens": (True,),
    **dict.fromkeys(("structured_outputs", "guided_json", "guided_regex", "guided_choice"), ()),
    **dict.fromkeys(("guided_grammar", "truncate_prompt_tokens", "reasoning_effort"), ()),
    **dict.fromkeys(("chat_template", "documents", "mm_processor_kwargs"), ()),
}
# Set by each route, since the two spell them differently.
_SHARED_PARAMS = [
    f.name for f in fields(SamplingParams) if f.name not in ("logprobs", "detokenize")
]


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # padding that clients discard


class Body(msgspec.Struct, kw_only=True):
    model: str | None = None
    n: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = None
    echo: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: str | None = None

    def sampling_params(self, defaults: Mapping[str, Any], **overrides: Any) -> SamplingParams:
        given = {name: getattr(self, name) for name in _SHARED_PARAMS} | overrides
        return SamplingParams(**{**defaults, **{k: v for k, v in given.items() if v is not None}})


class CompletionBody(Body, kw_only=True):
    prompt: str | list[int | str | list[int]]
    logprobs: int | None = None
    add_special_tokens: bool = True

    def prompts(self) -> list[Any]:
        if isinstance(self.prompt, str) or all(isinstance(item, int) for item in self.prompt):
            return [self.prompt]
        if any(isinstance(item, int) for item in self.prompt):
            expected, fix = "token ids, or several prompts", "Put token ids in a list of their own."
            raise bad_field("prompt", found="a mixture", expected=expected, fix=fix)
        if (choices := len(self.prompt) * (self.n or 1)) > MAX_CHOICES:
            found, expected = f"{choices:,} choices in all", f"at most {MAX_CHOICES:,}"
            raise bad_field("prompt", found=found, expected=expected, fix="Send several requests.")
        return self.prompt


class ChatBody(Body, kw_only=True):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] | None = None


B = TypeVar("B", bound=Body)


def read_body(data: bytes, kind: type[B]) -> B:
    given = {name: value for name, value in _read_object(data).items() if value is not None}
    for name, value in given.items():
        if name in _OFF and value not in _OFF[name]:
            what, fix = f"Firstlight does not support {name}", "Leave it out."
            raise RequestError(
                Problem("unsupported-field", what, show(value), "no value", fix), name
            )
        if name not in (*kind.__struct_fields__, *_OFF, *_DESCRIPTIVE):
            fix = suggestion(name, kind.__struct_fields__).strip() or "Leave it out."
            problem = Problem("unknown-field", "Unknown field", show(name), "a known one", fix)
            raise RequestError(problem, name[:120])
    try:
        # Not strict, as vLLM is not: "5" and 5.0 are both the integer 5.
        body = msgspec.convert(given, kind, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        raise _invalid(str(error), given) from None
    if body.stream_options is not None and not body.stream:
        raise bad_field("stream_options", found="no stream", expected="stream set to true")
    return body


def _read_object(data: bytes) -> dict[str, Any]:
    def malformed(found: str) -> RequestError:
        expected = f"a JSON object, nested at most {MAX_NESTING} deep"
        what, fix = "The request's body cannot be read", "Check its quotes and brackets."
        return RequestError(Problem("invalid-json", what, found, expected, fix))

    try:
        value = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"))
    except RecursionError:
        raise malformed("deeper nesting") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise malformed(str(error)) from None
    if not isinstance(value, dict):
        raise malformed(show(value))
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        inner = (item for o in level for item in (o.values() if type(o) is dict else o))
        if not (level := [item for item in inner if type(item) in (dict, list)]):
            return value
    raise malformed("deeper nesting")


def _invalid(message: str, given: Mapping[str, Any]) -> RequestError:
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", message):
        return bad_field(missing[1], found="no value", expected="one", fix="It is required.")
    name = re.findall(r"`\$\.(\w+)", message)[-1]
    reason = message.rpartition(" - at ")[0].replace("`", "")
    wanted = re.match(r"Expected ([^,]+)", reason)
    expected = wanted[1].removesuffix(" | null") if wanted else f"a valid value ({reason[:200]})"
    return bad_field(name, found=show(given[name]), expected=expected, fix=f"Correct {name}.")
