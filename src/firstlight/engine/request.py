"""A request that has been checked against the model, so that running it cannot fail."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import TYPE_CHECKING, Any

from firstlight.engine.pictures import Illustrations, illustrate
from firstlight.engine.startup import Startup
from firstlight.errors import RequestError, bad_field, show
from firstlight.formats.lora import Adapter
from firstlight.graph.batch import Sampling
from firstlight.inputs.content import Picture
from firstlight.settings import LoRARequest, SamplingParams

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Text is refused unread beyond this many characters for each token of context. Real text has
# about four, and tokenizing takes some hundred bytes of memory for each.
MAX_CHARACTERS_PER_TOKEN = 64
_ALWAYS_READ_CHARACTERS = 65_536
_GREEDY_BELOW = 1e-5


@dataclass(frozen=True, eq=False)
class Request:
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams
    sampling: Sampling
    max_tokens: int
    logprobs: int | None
    prompt_logprobs: int | None
    eos_token_ids: frozenset[int]
    stop_token_ids: frozenset[int]
    salt: bytes
    grammar: LLMatcher | None
    # Whether the output begins within reasoning, which a grammar waits out. None: it may.
    thinking: bool | None
    # Special tokens that are shown all the same, for a parser's sake.
    markers: frozenset[int]
    lora_request: LoRARequest | None
    adapter: Adapter | None
    illustrations: Illustrations | None
    arrived: float = field(default_factory=time.monotonic)

    def fingerprint(self, seed: int) -> bytes:
        """All that its tokens depend on, as any process would write it."""
        pictures = [span.digest for span in self.illustrations.spans] if self.illustrations else []
        adapter = self.lora_request and self.lora_request.path
        # Clients make these from sets, whose order differs between processes.
        stops = sorted(self.params.stop or ()), sorted(self.stop_token_ids)
        params = vars(self.params) | {"stop": stops, "stop_token_ids": None}
        return ascii((self.prompt_token_ids, params, seed, pictures, adapter, self.salt)).encode()


def make_request(
    startup: Startup,
    prompt: str | Sequence[int],
    params: SamplingParams,
    *,
    add_special_tokens: bool = True,
    cache_salt: str | None = None,
    lora_request: LoRARequest | None = None,
    thinking: bool | None = False,
    markers: Iterable[str] = (),
    keep_start: bool = False,
    pictures: Sequence[Picture] = (),
    processor_kwargs: Mapping[str, Any] | None = None,
) -> Request:
    """Raises RequestError. Any thread may call it. A prompt that is to be truncated keeps its end,
    or with `keep_start` its start."""
    params = params.clone()
    plan = startup.plan
    vocab, context = plan.graph.vocab_size, plan.memory.max_model_len
    if isinstance(prompt, str):
        if len(prompt) > readable_characters(context):
            raise _too_long(f"{len(prompt):,} characters", context)
        text, prompt = prompt, startup.tokenizer.encode(prompt, add_special_tokens)
    else:
        text = None
    illustrations = None
    if pictures:
        given = checked_ids("prompt", prompt, vocab)
        prompt, illustrations = illustrate(
            plan, startup.tokenizer, given, pictures, processor_kwargs
        )
    if (kept := params.truncate_prompt_tokens) is not None:
        kept = max(1, context - (params.max_tokens or 1)) if kept == -1 else kept
        if len(prompt) > kept and pictures:
            found, expected = f"{kept:,}, of {len(prompt):,}", "no cut in a prompt with pictures"
            raise bad_field("truncate_prompt_tokens", found=found, expected=expected)
        if len(prompt) > kept:
            text, prompt = None, prompt[:kept] if keep_start else prompt[-kept:]
    if len(prompt) >= context:
        found = f"{len(prompt):,} tokens" + " or more, with the pictures'" * bool(pictures)
        raise _too_long(found, context)
    if len(prompt) == 0:
        raise bad_field("prompt", found="no tokens", expected="at least one", fix="Send some text.")
    token_ids = checked_ids("prompt", prompt, vocab)

    eos_ids = startup.eos_token_ids
    stop_ids = frozenset(checked_ids("stop_token_ids", params.stop_token_ids or (), vocab))
    allowed = checked_ids("allowed_token_ids", params.allowed_token_ids or (), vocab)
    endings = eos_ids | stop_ids
    if params.min_tokens and all(token in endings for token in allowed or range(vocab)):
        found = f"{params.min_tokens}, though every allowed token ends the output"
        raise bad_field("min_tokens", found=found, expected="0, or another token to choose")

    bias = params.logit_bias or {}
    sampling = Sampling(
        temperature=0.0 if params.temperature < _GREEDY_BELOW else float(params.temperature),
        top_k=int(params.top_k) if 0 < params.top_k < vocab else 0,
        top_p=float(params.top_p),
        min_p=float(params.min_p),
        repetition_penalty=float(params.repetition_penalty),
        frequency_penalty=float(params.frequency_penalty),
        presence_penalty=float(params.presence_penalty),
        allowed=allowed,
        bias_ids=checked_ids("logit_bias", bias, vocab),
        bias_values=[float(value) for value in bias.values()],
        scores_processed=plan.settings.logprobs_mode.startswith("processed"),
        scores_logits=plan.settings.logprobs_mode.endswith("logits"),
    )
    limit = plan.settings.max_logprobs
    return Request(
        prompt=text,
        prompt_token_ids=token_ids,
        params=params,
        sampling=sampling,
        max_tokens=min(params.max_tokens or context, context - len(token_ids)),
        logprobs=_logprob_count("logprobs", params.logprobs, vocab, limit),
        prompt_logprobs=_logprob_count("prompt_logprobs", params.prompt_logprobs, vocab, limit),
        eos_token_ids=eos_ids,
        stop_token_ids=stop_ids,
        salt=hashlib.sha256(cache_salt.encode()).digest() if cache_salt else b"",
        adapter=None if lora_request is None else startup.adapters.find(lora_request),
        lora_request=lora_request,
        illustrations=illustrations,
        thinking=thinking,
        markers=frozenset(t for t in map(startup.tokenizer.token_id, markers) if t is not None),
        grammar=startup.grammars.compile(wanted) if (wanted := params.structured_outputs) else None,
    )


def readable_characters(context: int) -> int:
    return max(MAX_CHARACTERS_PER_TOKEN * context, _ALWAYS_READ_CHARACTERS)


def _too_long(found: str, context: int) -> RequestError:
    # Clients recognise this error by the words "maximum context length".
    expected = f"room for output, as this model's maximum context length is {context} tokens"
    return bad_field("prompt", found=found, expected=expected, fix="Shorten the prompt.")


def checked_ids(param: str, values: Iterable[object], vocab: int) -> list[int]:
    checked = []
    for value in values:
        whole = type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))
        if not whole or not 0 <= (token := int(value)) < vocab:  # type: ignore[call-overload]
            expected = f"token ids from 0 to {vocab - 1}"
            raise bad_field(param, found=show(value), expected=expected, fix=f"Correct {param}.")
        checked.append(token)
    return checked


def _logprob_count(param: str, asked: int | None, vocab: int, limit: int) -> int | None:
    if asked is None:
        return None
    count = vocab if asked == -1 else int(asked)
    if count > limit != -1:
        fix = "Ask for fewer, or start with a larger --max-logprobs."
        raise bad_field(param, found=show(asked), expected=f"0 to {limit}", fix=fix)
    return min(count, vocab)
