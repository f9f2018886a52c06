"""A prompt in any of the forms that vLLM's Python interface takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from firstlight.conversation.parsers.reasoning import thinks_first
from firstlight.errors import bad_field, show
from firstlight.inputs.chat import THINK_CLOSE
from firstlight.inputs.content import Picture
from firstlight.offline.hf_tokenizer import HfTokenizer
from firstlight.request.params import Rules, check_params
from firstlight.request.request import Request, make_request
from firstlight.settings import LoRARequest, SamplingParams
from firstlight.startup import Startup

Prompt = str | Sequence[int] | Mapping[str, Any]

_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data", "mm_processor_kwargs", "cache_salt")
_TOKENIZING = ("add_special_tokens", "truncation", "max_length")


class ReadPrompt(NamedTuple):
    text: str | Sequence[int]
    pictures: Sequence[Picture] = ()
    processor_kwargs: Mapping[str, Any] | None = None
    cache_salt: str | None = None
    add_special_tokens: bool = True
    continued: str = ""  # the message that the output goes on from, and so its grammar does too

    def tokenized(self, tokenizer: HfTokenizer, options: Mapping[str, Any] | None) -> ReadPrompt:
        """`options` are vLLM's `tokenization_kwargs`. Without any, the engine tokenizes."""
        if not options:
            return self
        if not isinstance(self.text, str) or not set(options) <= set(_TOKENIZING):
            expected = f"text prompts, and no keys but {', '.join(_TOKENIZING)}"
            raise bad_field("tokenization_kwargs", found=show(options), expected=expected)
        options = {"add_special_tokens": self.add_special_tokens, **options}
        return self._replace(text=tokenizer.encode(self.text, **options))

    def request(
        self, startup: Startup, params: SamplingParams | Rules, adapter: LoRARequest | None
    ) -> Request:
        if not isinstance(params, SamplingParams | Rules):
            raise bad_field("sampling_params", found=show(params), expected="a SamplingParams")
        if not isinstance(self.processor_kwargs, Mapping | None):
            raise bad_field(
                "mm_processor_kwargs", found=show(self.processor_kwargs), expected="a dict"
            )
        rules = params if isinstance(params, Rules) else check_params(startup, params, adapter)
        if self.continued and (wanted := rules.params.structured_outputs):
            answer = self.continued.rpartition(THINK_CLOSE)[2]
            rules = replace(rules, grammar=startup.grammars.compile(wanted, written=answer))
        return make_request(
            startup,
            self.text,
            rules,
            add_special_tokens=self.add_special_tokens,
            cache_salt=self.cache_salt and str(self.cache_salt),
            lora_request=adapter,
            thinking=thinks_first(self.text, startup),
            pictures=self.pictures,
            processor_kwargs=self.processor_kwargs,
        )


def read_prompt(prompt: Any) -> ReadPrompt:
    fields, value = {}, prompt
    if isinstance(prompt, Mapping) and all(key in _KEYS for key in prompt):
        fields, value = dict(prompt), prompt.get("prompt_token_ids", prompt.get("prompt"))
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, str | list | tuple):
        expected = f"text, token ids, or a dict with no keys but {', '.join(_KEYS)}"
        raise bad_field("prompt", found=show(prompt), expected=expected, fix="Pass one of those.")
    media = fields.get("multi_modal_data") or {}
    if not isinstance(media, Mapping) or set(media) - {"image"}:
        found = show(list(media) if isinstance(media, Mapping) else media)
        fix = "Remove the rest: video and audio are not supported."
        raise bad_field("multi_modal_data", found=found, expected="a dict with only image", fix=fix)
    images = media.get("image", [])
    pictures = list(map(Picture, images if isinstance(images, list | tuple) else [images]))
    return ReadPrompt(value, pictures, fields.get("mm_processor_kwargs"), fields.get("cache_salt"))
