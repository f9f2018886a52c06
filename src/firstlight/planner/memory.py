"""Fits the options that were left unset into the memory budget."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass
from itertools import starmap

from firstlight.errors import FirstlightError, refusal, size_text
from firstlight.footprints import Footprint
from firstlight.formats import Binding
from firstlight.graph.cache import BLOCK_TOKENS, blocks_for
from firstlight.graph.kinds import Dense
from firstlight.graph.ops import Graph
from firstlight.hardware import Cpu
from firstlight.settings import Settings

# vLLM's default, and then smaller steps, which cost little speed and free memory for the cache.
_STEP_TOKENS = (2048, 1024, 512, 256, 128, 64, 32)
_MIN_MODEL_LEN = 2


@dataclass(frozen=True)
class Memory:
    max_model_len: int
    step_tokens: int
    blocks: int
    block_bytes: int
    weights_bytes: int
    activations: dict[str, int]
    reserves: dict[str, int]
    budget_bytes: int
    notes: tuple[str, ...]

    @property
    def cache_bytes(self) -> int:
        return self.blocks * self.block_bytes

    @property
    def total_bytes(self) -> int:
        working = sum(self.activations.values()) + sum(self.reserves.values())
        return self.weights_bytes + self.cache_bytes + working


def blocks_to_run(length: int, window: int | None, step_tokens: int) -> int:
    """The most blocks that one sequence holds at once on its way to `length` tokens."""
    if window is None:
        return blocks_for(length)
    # The window and the step's new tokens may each begin partway through a block.
    return min(blocks_for(length), blocks_for(window + step_tokens) + 1)


class _Fitter:
    def __init__(
        self, settings: Settings, graph: Graph, binding: Binding, footprint: Footprint, cpu: Cpu
    ) -> None:
        self.settings, self.graph, self.footprint, self.cpu = settings, graph, footprint, cpu
        self.binding = binding
        self.weights = sum(starmap(footprint.weight_bytes, binding.kinds.items()))
        self.reserves = {"loading": binding.reading_bytes, **footprint.reserves()}
        self.block = sum(map(footprint.block_bytes, graph.caches))
        self.window = graph.window
        self.notes: list[str] = []
        self.budget = self._budget()

    def _budget(self) -> int:
        share, free = self.settings.gpu_memory_utilization, self.cpu.free_bytes
        if share is None:
            return free
        asked = int(share * self.cpu.total_bytes)
        if self.settings.kv_cache_memory_bytes is not None:
            self.notes.append("--kv-cache-memory-bytes overrides --gpu-memory-utilization.")
            return free
        if asked > free:
            self.notes.append(
                f"--gpu-memory-utilization {share} is {size_text(asked)}, but only "
                f"{size_text(free)} is free, so that is the budget."
            )
        return min(asked, free)

    def fixed_bytes(self, step_tokens: int) -> int:
        activations = self.footprint.activations(self.graph, step_tokens, self.wanted_length())
        return self.weights + sum(activations.values()) + sum(self.reserves.values())

    def blocks(self, step_tokens: int) -> int:
        """The most that there may be. A cache of the user's size is had whole or not at all."""
        room = max(0, self.budget - self.fixed_bytes(step_tokens)) // self.block
        if self.settings.kv_cache_memory_bytes is None:
            return room
        asked = self.settings.kv_cache_memory_bytes // self.block
        return asked if min(asked, self.usable_blocks(self.wanted_length())) <= room else 0

    def wanted_length(self) -> int:
        return self.settings.max_model_len or self.graph.max_positions

    def usable_blocks(self, length: int) -> int:
        return self.settings.max_num_seqs * blocks_for(length)

    def longest(self, step_tokens: int) -> int:
        return bisect_right(
            range(1, self.wanted_length() + 1),
            self.blocks(step_tokens),
            key=lambda length: blocks_to_run(length, self.window, step_tokens),
        )

    def fit(self) -> Memory:
        settings = self.settings
        given = settings.max_num_batched_tokens
        most = settings.max_num_seqs * self.wanted_length()
        choices = [min(tokens, most) for tokens in ((given,) if given else _STEP_TOKENS)]
        lengths = list(map(self.longest, choices))
        best = max(lengths)
        if best < (settings.max_model_len or _MIN_MODEL_LEN):
            raise self.shortfall(choices[-1], best)
        step_tokens = choices[lengths.index(best)]
        blocks = min(self.blocks(step_tokens), self.usable_blocks(best))

        if settings.max_model_len is None:
            limit = self.graph.max_positions
            why = "the model's limit" if best == limit else f"the longest that fits, of {limit:,}"
            self.notes.append(f"--max-model-len is unset, so it is {best:,}: {why}.")
        if step_tokens < choices[0]:
            self.notes.append(
                f"Steps are cut to {step_tokens} tokens, to make room for the context."
            )
        if settings.kv_cache_memory_bytes and blocks < settings.kv_cache_memory_bytes // self.block:
            self.notes.append(
                "The cache is smaller than --kv-cache-memory-bytes, because --max-num-seqs "
                "sequences of the full length need no more."
            )
        return Memory(
            max_model_len=best,
            step_tokens=step_tokens,
            blocks=blocks,
            block_bytes=self.block,
            weights_bytes=self.weights,
            activations=self.footprint.activations(self.graph, step_tokens, self.wanted_length()),
            reserves=self.reserves,
            budget_bytes=self.budget,
            notes=tuple(self.notes),
        )

    def shortfall(self, step_tokens: int, longest: int) -> FirstlightError:
        settings = self.settings
        length = settings.max_model_len or BLOCK_TOKENS
        cache = blocks_to_run(length, self.window, step_tokens) * self.block
        shorter = f"Use --max-model-len {longest} or less. " if longest >= _MIN_MODEL_LEN else ""
        asked = settings.kv_cache_memory_bytes
        if asked is not None and asked < cache:
            return refusal(
                "cache-too-small",
                f"The cache cannot hold one sequence of {length:,} tokens",
                found=f"--kv-cache-memory-bytes {asked} ({size_text(asked)})",
                expected=f"at least {cache} ({size_text(cache)})",
                fix=f"{shorter}{'Or raise' if shorter else 'Raise'} --kv-cache-memory-bytes.",
            )
        fixed, cache = self.fixed_bytes(step_tokens), asked or cache
        remedies = {
            "lower --kv-cache-memory-bytes": asked is not None and fixed < self.budget,
            "raise --gpu-memory-utilization": self.budget < self.cpu.free_bytes,
            "lower --max-num-batched-tokens": step_tokens > _STEP_TOKENS[-1],
            "use --dtype bfloat16": self.binding.dtype == "float32",
            "use --quantization int8 or int4": all(
                isinstance(kind, Dense) for kind in self.binding.kinds.values()
            ),
            "free some memory or choose a smaller model": True,
        }
        advice = ", or ".join(remedy for remedy, helps in remedies.items() if helps)
        return refusal(
            "out-of-memory",
            "The model does not fit in memory",
            found=f"a budget of {size_text(self.budget)}, of {size_text(self.cpu.total_bytes)} in "
            f"all and {size_text(self.cpu.free_bytes)} free",
            expected=f"{size_text(fixed + cache)}: {size_text(self.weights)} of weights, "
            f"{size_text(cache)} of cache and {size_text(fixed - self.weights)} to work in",
            fix=f"{shorter}Or {advice}." if shorter else f"{advice[0].upper()}{advice[1:]}.",
        )


def fit_memory(
    settings: Settings, graph: Graph, binding: Binding, footprint: Footprint, cpu: Cpu
) -> Memory:
    return _Fitter(settings, graph, binding, footprint, cpu).fit()
