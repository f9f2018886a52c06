"""Everything that can be checked or decided before a weight is read."""

from __future__ import annotations

from dataclasses import dataclass

from firstlight.checkpoint import locate, read_headers, read_json
from firstlight.errors import Problems
from firstlight.formats import read_quantization
from firstlight.hardware import Cpu, probe_cpu
from firstlight.inputs.chat import ChatTemplate, find_template
from firstlight.inputs.generation import Generation, read_generation
from firstlight.inputs.tokenizer import Tokenizer
from firstlight.planner import Plan, check_config, make_plan
from firstlight.settings import Settings


@dataclass(frozen=True)
class Startup:
    plan: Plan
    tokenizer: Tokenizer
    chat_template: ChatTemplate
    generation: Generation


def prepare(settings: Settings, cpu: Cpu | None = None) -> Startup:
    """Raises one error with every problem that it found."""
    cpu = cpu or probe_cpu()
    source = locate(settings.model, settings.revision)
    folder = source.folder
    config = read_json(folder / "config.json")

    problems = Problems()
    with problems.gather():
        tokenizer = Tokenizer(folder)
        template = find_template(folder, tokenizer.config, settings.chat_template)
        chat_template = ChatTemplate(template, tokenizer.special_tokens)
    with problems.gather():
        take_defaults = settings.generation_config == "auto"
        generation = read_generation(folder, config, take_defaults=take_defaults)
    with problems.gather():
        quantization = read_quantization(folder, config)
        if source.pending:
            check_config(settings, config, quantization, cpu)
            if not problems:
                source.fetch_weights()
        if not (source.pending and problems):
            plan = make_plan(settings, config, quantization, read_headers(folder), cpu)
    problems.raise_any()
    return Startup(plan, tokenizer, chat_template, generation)
