"""The plan: a pure function of the settings, a checkpoint's headers and the hardware."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass

from firstlight.checkpoint import Config, StoredTensor
from firstlight.errors import Problems, refusal
from firstlight.footprints import CpuFootprint, Footprint, ReferenceFootprint
from firstlight.formats import Binding, bind, read_format
from firstlight.graph.kinds import FLOAT8
from firstlight.graph.ops import Graph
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


def check_config(settings: Settings, config: Config, quantization: Config, cpu: Cpu) -> None:
    """The checks that need no weight file, to run before one is downloaded."""
    problems = Problems()
    with problems.gather():
        read_format(quantization, settings.quantization)
    with problems.gather():
        _check_length(settings, build_graph(config))
    with problems.gather():
        _check_backend(settings, cpu)
    problems.raise_any()


def make_plan(
    settings: Settings,
    config: Config,
    quantization: Config,
    stored: Mapping[str, StoredTensor],
    cpu: Cpu,
) -> Plan:
    """Raises one error with every problem that it found."""
    problems = Problems()
    with problems.gather():
        _check_backend(settings, cpu)
    with problems.gather():
        graph = build_graph(config, stored)
        with problems.gather():
            _check_length(settings, graph)
        stored_format = read_format(quantization, settings.quantization)
        binding = bind(graph, stored, stored_format, settings.dtype, settings.quantization)
        footprint = _footprint(settings, binding.dtype, cpu)
        if (settings.max_model_len or 0) <= graph.max_positions:
            memory = fit_memory(settings, graph, binding, footprint, cpu)
    problems.raise_any()

    notes = [*memory.notes, *graph.notes, *binding.notes]
    rounded = {str(kind): footprint.input_bits(kind) for kind in set(binding.kinds.values())}
    if uses := [f"int{bits} for {kind} weights" for kind, bits in sorted(rounded.items()) if bits]:
        notes.append(
            f"For speed, activations are rounded to {' and '.join(uses)}. "
            "--no-quantize-activations keeps them in float32."
        )
    notes += [
        f"{flag_name(name)} has no effect: {INERT_OPTIONS[name].help}." for name in settings.ignored
    ]
    model_type = config.text("model_type")
    return Plan(settings, model_type, graph, binding, footprint, memory, tuple(notes))


def _footprint(settings: Settings, dtype: str, cpu: Cpu) -> Footprint:
    cache_dtype = {"auto": dtype, "fp8": FLOAT8}.get(
        settings.kv_cache_dtype, settings.kv_cache_dtype
    )
    if settings.backend == "reference":
        return ReferenceFootprint(cache_dtype, cpu.cores)
    isa = cpu.isas[0] if settings.cpu_isa == "auto" else settings.cpu_isa
    threads = settings.cpu_threads or cpu.cores
    return CpuFootprint(cache_dtype, isa, threads, settings.quantize_activations)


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
