"""vLLM's holder of an engine's options, and the start of an engine from any such options."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping
from typing import Any

from firstlight.engine.engine import Engine
from firstlight.engine.startup import prepare
from firstlight.entrypoints.flags import inherited_options
from firstlight.errors import refusal
from firstlight.planner import Verdict
from firstlight.planner.report import announce
from firstlight.settings import EVERY_OPTION, Settings


class EngineArgs:
    """Takes `LLM`'s keywords. They are checked when an engine starts."""

    # Clients leave out whatever the signature does not list.
    __signature__ = inspect.Signature(
        [
            inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None)
            for n in EVERY_OPTION
        ]
    )

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        vars(self).update(model=model, **options)

    def __getattr__(self, name: str) -> Any:
        if name not in EVERY_OPTION:
            raise AttributeError(f"Firstlight has no option {name!r}")
        return getattr(Settings, name, None)


class AsyncEngineArgs(EngineArgs):
    pass


def start_engine(options: Mapping[str, Any]) -> Engine:
    if listening := sorted({"host", "port", "api_key"} & options.keys()):
        raise refusal(
            "bad-option",
            "LLM does not listen for requests",
            found=" and ".join(listening),
            expected="no host, port or api_key",
            fix="Leave them out, or run `firstlight serve`.",
        )
    defaults = {n: v for n, v in inherited_options().items() if options.get(n) in (None, "auto")}
    settings, problems = Settings.salvage({**options, **defaults})

    def tell(verdict: Verdict) -> None:
        is_launched = settings.distributed_executor_backend == "external_launcher"
        if not is_launched or os.environ.get("RANK", "0") == "0":
            announce(verdict)

    return Engine(prepare(settings, earlier=problems, announce=tell))


def describe_model(engine: Engine) -> dict[str, Any]:
    """The fields of vLLM's ModelConfig that clients read."""
    plan = engine.startup.plan
    shared = ("model", "revision", "seed", "quantization", "max_logprobs", "logprobs_mode")
    return {name: getattr(plan.settings, name) for name in shared} | {
        "tokenizer": plan.settings.tokenizer or plan.settings.model,
        "served_model_name": plan.settings.model_names[0],
        "max_model_len": plan.memory.max_model_len,
        "dtype": f"torch.{plan.binding.dtype}",
    }
