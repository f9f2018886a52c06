"""A plan, written for people."""

from __future__ import annotations

import math
import textwrap
from collections import Counter

from firstlight.errors import size_text
from firstlight.graph.cache import BLOCK_TOKENS
from firstlight.graph.weights import Use
from firstlight.planner.memory import blocks_to_run
from firstlight.planner.plan import Plan


def parameter_count(plan: Plan) -> int:
    return sum(math.prod(weight.shape) for weight in plan.graph.weights)


def bits_per_weight(plan: Plan) -> float:
    return 8 * plan.memory.weights_bytes / parameter_count(plan)


def _weights_remark(plan: Plan) -> str:
    counts: Counter[str] = Counter()
    for weight, kind in plan.binding.kinds.items():
        if weight.is_matrix and weight.use is not Use.ROUTER:
            counts[str(kind)] += math.prod(weight.shape)
    bits = bits_per_weight(plan)
    return f"{' and '.join(kind for kind, _ in counts.most_common())}, {bits:.2f} bits each"


def describe(plan: Plan) -> str:
    memory, graph = plan.memory, plan.graph
    each = blocks_to_run(memory.max_model_len, graph.window, memory.step_tokens)
    at_once = min(memory.blocks // each, plan.settings.max_num_seqs)
    cache = f"{memory.blocks * BLOCK_TOKENS:,} tokens in {plan.footprint.cache_dtype}"
    shape = f"{len(graph.caches)} layers, {parameter_count(plan):,} parameters"
    sizes = [
        ("weights", memory.weights_bytes, _weights_remark(plan)),
        ("cache", memory.cache_bytes, f"{cache}, touched as used"),
        ("activations", sum(memory.activations.values()), f"{memory.step_tokens:,} tokens a step"),
        *(("reserve", size, name) for name, size in memory.reserves.items()),
        ("total", memory.total_bytes, f"of a budget of {size_text(memory.budget_bytes)}"),
    ]
    lines = [
        f"Plan for {plan.settings.model}",
        f"  model        {plan.model_type}, {shape}",
        f"  backend      {plan.footprint.describe()}",
        f"  context      {memory.max_model_len:,} tokens, with room for {at_once:,} such at once",
        *(f"  {name:<12} {size_text(size):>10}  {remark}" for name, size, remark in sizes),
    ]
    for note in plan.notes:
        lines += textwrap.wrap(
            note, 80, initial_indent="  * ", subsequent_indent="    ", break_on_hyphens=False
        )
    return "\n".join(lines)
