"""The plan: a pure function of the settings, a checkpoint's headers and the hardware."""

from __future__ import annotations

import importlib.util
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from firstlight.checkpoint import Config, StoredTensor
from firstlight.errors import Problems, refusal
from firstlight.footprints import CpuFootprint, Footprint, ReferenceFootprint
from firstlight.formats import Binding, bind, check_format
from firstlight.graph.ops import Graph
from firstlight.graph.weights import DTYPE_BYTES
from firstlight.hardware import Cpu
from firstlight.models import build_graph
from firstlight.planner.memory import Memory, fit_memory
from firstlight.settings import INERT_OPTIONS, Settings, flag_name


@dataclass(frozen=True)
class Plan:
    settings: Settings
    model_type: str
    graph: Graph
    binding: Binding
    footprint: Footprint
    memory: Memory
    notes: tuple[str, ...]


def check_config(settings: Settings, config: Config, cpu: Cpu) -> None:
    """The checks that need no weight file, to run before one is downloaded."""
    problems = Problems()
    with problems.gather():
        check_format(config)
    with problems.gather():
        _check_length(settings, build_graph(config))
    with problems.gather():
        _check_backend(settings, cpu)
    problems.raise_any()


def make_plan(
    settings: Settings, config: Config, stored: Mapping[str, StoredTensor], cpu: Cpu
) -> Plan:
    """Raises one error with every problem that it found."""
    check_format(config)
    graph = build_graph(config, stored)
    stored_types = _stored_types(stored)
    dtype = stored_types[0] if settings.dtype == "auto" else settings.dtype
    footprint = _footprint(settings, dtype, cpu)

    problems = Problems()
    with problems.gather():
        _check_backend(settings, cpu)
    with problems.gather():
        binding = bind(graph, stored)
    with problems.gather():
        _check_length(settings, graph)
        memory = fit_memory(settings, graph, footprint, cpu)
    problems.raise_any()

    notes = [*memory.notes, *graph.notes, *binding.notes]
    notes += [
        f"Weights stored as {kind} are rounded to {dtype}."
        for kind in stored_types
        if dtype not in (kind, "float32")
    ]
    notes += [
        f"{flag_name(name)} has no effect: {INERT_OPTIONS[name].help}." for name in settings.ignored
    ]
    return Plan(
        settings, config.text("model_type"), graph, binding, footprint, memory, tuple(notes)
    )


def _stored_types(stored: Mapping[str, StoredTensor]) -> list[str]:
    """The matrices' types, commonest first. The config's own word for this is often stale."""
    sizes: Counter[str] = Counter()
    for tensor in stored.values():
        if len(tensor.shape) > 1 and tensor.dtype in DTYPE_BYTES:
            sizes[tensor.dtype] += tensor.size
    return [dtype for dtype, _ in sizes.most_common()] or ["bfloat16"]


def _footprint(settings: Settings, dtype: str, cpu: Cpu) -> Footprint:
    if settings.backend == "reference":
        return ReferenceFootprint(dtype)
    isa = cpu.isas[0] if settings.cpu_isa == "auto" else settings.cpu_isa
    return CpuFootprint(dtype, isa, settings.cpu_threads or cpu.cores)


def _check_backend(settings: Settings, cpu: Cpu) -> None:
    if settings.backend != "reference":
        if settings.cpu_isa not in ("auto", *cpu.isas):
            raise refusal(
                "unsupported-isa",
                "This processor cannot run those kernels",
                found=f"--cpu-isa {settings.cpu_isa}",
                expected=f"one of {', '.join(cpu.isas)}",
                fix="Leave --cpu-isa out.",
            )
    elif settings.cpu_isa != "auto" or settings.cpu_threads:
        raise refusal(
            "bad-option",
            "The reference backend leaves kernels and threads to PyTorch",
            found="--cpu-isa or --cpu-threads with --backend reference",
            expected="those options only with the cpu backend",
            fix="Leave them out.",
        )
    elif importlib.util.find_spec("torch") is None:
        raise refusal(
            "missing-extra",
            "The reference backend needs PyTorch",
            found="no torch package",
            expected="Firstlight's reference extra",
            fix="Run `pip install '.[reference]'` in Firstlight's folder, or leave --backend out.",
        )


def _check_length(settings: Settings, graph: Graph) -> None:
    if settings.max_model_len and settings.max_model_len > graph.max_positions:
        raise refusal(
            "context-too-long",
            "The model was not made for so long a context",
            found=f"--max-model-len {settings.max_model_len}",
            expected=f"at most {graph.max_positions}, by its config.json",
            fix=f"Use --max-model-len {graph.max_positions}, or leave it out.",
        )
