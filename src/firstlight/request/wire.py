"""A request as bytes, for a replica of the same model. Reading them runs no code.

The sender has done the work that grows with a request: its prompt is tokens, its images are
scaled pixels, and its grammar has passed its trial. An adapter is named by its path.
"""

from __future__ import annotations

import os
import time
from dataclasses import replace
from typing import NamedTuple

import msgspec

from firstlight.grammar import Grammar
from firstlight.grammar.trial import Tried
from firstlight.inputs.thinking import Tags
from firstlight.request.images import MultimodalInputs
from firstlight.request.params import check_params
from firstlight.request.request import Request
from firstlight.settings import LoRARequest, SamplingParams
from firstlight.startup import Startup


class _Grammar(NamedTuple):
    options: list[Tried]
    written: str
    written_ids: tuple[int, ...]


class _Adapter(NamedTuple):
    name: str
    number: int
    path: bytes


class _Request(msgspec.Struct, array_like=True):
    prompt: str | None
    prompt_token_ids: list[int]
    params: bytes  # as JSON, whose integers have no limit
    grammar: _Grammar | None
    max_tokens: int
    salt: bytes
    thinking: bool | None
    tags: Tags
    markers: frozenset[int]
    adapter: _Adapter | None
    images: MultimodalInputs | None
    age: float  # machines do not share a monotonic clock


def encode(request: Request) -> bytes:
    grammar = adapter = None
    if own := request.rules.grammar:
        grammar = _Grammar([option.tried for option in own.options], own.written, own.written_ids)
    if lora := request.lora_request:
        adapter = _Adapter(lora.name, lora.lora_int_id, os.fsencode(lora.path))
    params = replace(request.params, structured_outputs=None)
    sent = _Request(
        request.prompt,
        request.prompt_token_ids,
        msgspec.json.encode(params, enc_hook=lambda number: number.item()),  # NumPy's
        grammar,
        int(request.max_tokens),
        request.salt,
        request.thinking,
        request.tags,
        request.markers,
        adapter,
        request.multimodal,
        time.monotonic() - request.arrived,
    )
    return msgspec.msgpack.encode(sent)


def decode(data: bytes, startup: Startup) -> Request:
    """Raises RequestError if this replica cannot use the adapter."""
    sent = msgspec.msgpack.decode(data, type=_Request)
    lora = adapter = None
    if named := sent.adapter:
        lora = LoRARequest(named.name, named.number, os.fsdecode(named.path))
        adapter = startup.adapters.find(lora)
    rules = check_params(startup, msgspec.json.decode(sent.params, type=SamplingParams), lora)
    if own := sent.grammar:
        options = tuple(map(startup.grammars.compiled, own.options))
        rules = replace(rules, grammar=Grammar(options, own.written, own.written_ids))
    return Request(
        prompt=sent.prompt,
        prompt_token_ids=sent.prompt_token_ids,
        rules=rules,
        max_tokens=sent.max_tokens,
        salt=sent.salt,
        thinking=sent.thinking,
        tags=sent.tags,
        markers=sent.markers,
        lora_request=lora,
        adapter=adapter,
        multimodal=sent.images,
        arrived=time.monotonic() - sent.age,
    )
