"""Offline generation, as with vLLM's class of the same name."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from firstlight.engine.outputs import RequestOutput
from firstlight.engine.pictures import check_count
from firstlight.engine.request import Request
from firstlight.entrypoints.llm_engine import LLMEngine
from firstlight.entrypoints.progress import progress_bar
from firstlight.entrypoints.prompts import Prompt, ReadPrompt, read_prompt
from firstlight.errors import FirstlightError, bad_field, show
from firstlight.inputs.chat import ChatTemplate, Message
from firstlight.inputs.content import pictures_in
from firstlight.inputs.tokenizer import Tokenizer
from firstlight.settings import LoRARequest, SamplingParams

Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None


class LLM:
    """Takes the options of `firstlight serve` as keywords, such as `max_model_len=4096`.

    Raises StartRefused, with every problem that it found, if the model cannot start. Its methods
    for sleep and for weights are `LLMEngine`'s.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self.llm_engine = engine = LLMEngine(model, **options)
        self._core, self._startup = engine.core, engine.core.startup
        self.plan, self._request_ids = self._startup.plan, itertools.count()
        self.sleep, self.wake_up, self.is_sleeping = (
            engine.sleep,
            engine.wake_up,
            engine.is_sleeping,
        )
        self.load_weights, self.reload_weights = engine.load_weights, engine.reload_weights
        self.reset_prefix_cache, self.reset_mm_cache = (
            engine.reset_prefix_cache,
            engine.reset_mm_cache,
        )
        self.collective_rpc = engine.collective_rpc

    def get_tokenizer(self) -> Tokenizer:
        return self._startup.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**self._startup.generation.defaults)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """Completes each prompt, and returns the results in the same order.

        A prompt is text, token ids, or a dict with `prompt` or `prompt_token_ids`, and perhaps
        `multi_modal_data`. Every prompt is checked before any runs.
        """
        several = isinstance(prompts, list | tuple) and not (
            prompts and isinstance(prompts[0], Integral)
        )
        every: Sequence[Any] = prompts if several else [prompts]  # type: ignore[assignment]
        return self._run(list(map(read_prompt, every)), sampling_params, use_tqdm, lora_request)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list of them."""
        template = self._startup.tool_template if tools else self._startup.chat_template
        if chat_template is not None:
            template = ChatTemplate(chat_template, template.variables)
        several = isinstance(messages, list | tuple) and all(
            isinstance(conversation, list | tuple) for conversation in messages
        )
        conversations: Sequence[Any] = messages if several else [messages]

        def prompt(conversation: Any) -> ReadPrompt:
            pictures = pictures_in(conversation)
            check_count(self.plan, len(pictures))
            text = template.render(
                conversation,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                variables={"tools": tools or None, **(chat_template_kwargs or {})},
            )
            return ReadPrompt(text, pictures, mm_processor_kwargs, add_special_tokens=False)

        return self._run(list(map(prompt, conversations)), sampling_params, use_tqdm, lora_request)

    def _run(
        self, prompts: Sequence[ReadPrompt], params: Params, show_progress: bool, adapters: Adapters
    ) -> list[RequestOutput]:
        params = self.get_default_sampling_params() if params is None else params
        every = zip(
            prompts,
            _one_each("sampling_params", params, SamplingParams, len(prompts)),
            _one_each("lora_request", adapters, LoRARequest | None, len(prompts)),
            strict=True,
        )
        requests = [prompt.request(self._startup, own, adapter) for prompt, own, adapter in every]
        with self.llm_engine.lock:
            if self.llm_engine.has_unfinished_requests():
                found, fix = "requests that llm_engine was given", "Step it until they are over."
                raise bad_field("prompts", found=found, expected="an idle engine", fix=fix)
            try:
                return self._complete(requests, show_progress)
            finally:
                # After Ctrl-C, the next call must not inherit this one's work.
                for request in requests:
                    self._core.abort(request)

    def _complete(self, requests: list[Request], show_progress: bool) -> list[RequestOutput]:
        outputs = {r: RequestOutput.empty(str(next(self._request_ids)), r) for r in requests}
        for request in requests:
            self._core.add(request)
        with progress_bar(sum(r.params.n for r in requests), show_progress) as advance:
            while self._core.busy:
                updates = self._core.step()
                for update in updates:
                    if update.failure:
                        raise FirstlightError(update.failure)
                    outputs[update.request].add(update)
                advance(sum(update.finish_reason is not None for update in updates), len(updates))
        return list(outputs.values())


def _one_each(name: str, given: Any, kind: Any, count: int) -> Sequence[Any]:
    every = given if isinstance(given, list | tuple) else [given] * count
    if len(every) != count or not all(isinstance(own, kind) for own in every):
        expected = f"one for all, or a list of {count}: one for each prompt"
        raise bad_field(name, found=show(given), expected=expected)
    return every
