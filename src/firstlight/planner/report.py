"""A plan, written for people."""

from __future__ import annotations

import textwrap

from firstlight.errors import size_text
from firstlight.graph.cache import BLOCK_TOKENS
from firstlight.planner.memory import blocks_to_run
from firstlight.planner.plan import Plan


def describe(plan: Plan) -> str:
    memory, graph = plan.memory, plan.graph
    each = blocks_to_run(memory.max_model_len, graph.window, memory.step_tokens)
    at_once = min(memory.blocks // each, plan.settings.max_num_seqs)
    sizes = [
        ("weights", memory.weights_bytes, f"{len(plan.binding.sources):,} tensors"),
        ("cache", memory.cache_bytes, f"{memory.blocks * BLOCK_TOKENS:,} tokens, touched as used"),
        ("activations", sum(memory.activations.values()), f"{memory.step_tokens:,} tokens a step"),
        *(("reserve", size, name) for name, size in memory.reserves.items()),
        ("total", memory.total_bytes, f"of a budget of {size_text(memory.budget_bytes)}"),
    ]
    lines = [
        f"Plan for {plan.settings.model}",
        f"  model        {plan.model_type}, {len(graph.caches)} layers, {plan.footprint.dtype}",
        f"  backend      {plan.footprint.describe()}",
        f"  context      {memory.max_model_len:,} tokens, with room for {at_once:,} such at once",
        *(f"  {name:<12} {size_text(size):>10}  {remark}" for name, size, remark in sizes),
    ]
    for note in plan.notes:
        lines += textwrap.wrap(
            note, 80, initial_indent="  * ", subsequent_indent="    ", break_on_hyphens=False
        )
    return "\n".join(lines)
