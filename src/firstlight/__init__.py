"""An LLM inference engine that starts the first time, or says exactly why not."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from firstlight.engine.outputs import CompletionOutput, Logprob, RequestOutput
    from firstlight.entrypoints.llm import LLM
    from firstlight.entrypoints.plan import plan
    from firstlight.errors import FirstlightError, Problem
    from firstlight.planner import StartRefused, Verdict
    from firstlight.settings import (
        GuidedDecodingParams,
        LoRARequest,
        SamplingParams,
        StructuredOutputsParams,
    )

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "CompletionOutput",
    "FirstlightError",
    "GuidedDecodingParams",
    "LoRARequest",
    "Logprob",
    "Problem",
    "RequestOutput",
    "SamplingParams",
    "StartRefused",
    "StructuredOutputsParams",
    "Verdict",
    "plan",
]

# Imported on first use, so that a command pays only for what it needs.
_HOMES = {
    "LLM": "entrypoints.llm",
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
