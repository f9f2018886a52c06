"""An LLM inference engine that starts the first time, or says exactly why not."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from firstlight.engine.outputs import CompletionOutput, Logprob, RequestOutput
    from firstlight.entrypoints.async_llm_engine import AsyncLLMEngine
    from firstlight.entrypoints.engine_args import AsyncEngineArgs, EngineArgs
    from firstlight.entrypoints.llm import LLM
    from firstlight.entrypoints.llm_engine import LLMEngine
    from firstlight.entrypoints.plan import plan
    from firstlight.errors import FirstlightError, Problem
    from firstlight.planner import StartRefused, Verdict
    from firstlight.settings import (
        GuidedDecodingParams,
        LoRARequest,
        RequestOutputKind,
        SamplingParams,
        StructuredOutputsParams,
    )

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLMEngine",
    "CompletionOutput",
    "EngineArgs",
    "FirstlightError",
    "GuidedDecodingParams",
    "LLMEngine",
    "LoRARequest",
    "Logprob",
    "Problem",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StartRefused",
    "StructuredOutputsParams",
    "Verdict",
    "plan",
]

# Imported on first use, so that a command pays only for what it needs.
_HOMES = {
    "LLM": "entrypoints.llm",
    "LLMEngine": "entrypoints.llm_engine",
    "AsyncLLMEngine": "entrypoints.async_llm_engine",
    "EngineArgs": "entrypoints.engine_args",
    "AsyncEngineArgs": "entrypoints.engine_args",
    "RequestOutputKind": "settings",
    "CompletionOutput": "engine.outputs",
    "FirstlightError": "errors",
    "GuidedDecodingParams": "settings",
    "LoRARequest": "settings",
    "Logprob": "engine.outputs",
    "Problem": "errors",
    "RequestOutput": "engine.outputs",
    "SamplingParams": "settings",
    "StartRefused": "planner",
    "StructuredOutputsParams": "settings",
    "Verdict": "planner",
    "plan": "entrypoints.plan",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'firstlight' has no attribute {name!r}")
    return getattr(importlib.import_module(f"firstlight.{_HOMES[name]}"), name)
