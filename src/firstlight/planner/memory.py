"""Fits the options that were left unset into each device's budget."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from firstlight.errors import Problem, size_text
from firstlight.footprints import Footprint
from firstlight.footprints.base import Holding
from firstlight.formats import Binding
from firstlight.graph.cache import blocks_for
from firstlight.graph.ops import Graph
from firstlight.hardware import Cpu, Target
from firstlight.settings import Settings

# vLLM's default, and then smaller steps, which free memory for the cache.
_STEP_TOKENS = (2048, 1024, 512, 256, 128, 64, 32)
# Smaller steps are slower, so a context that nobody asked for must gain this much from one.
_WORTH_A_SMALLER_STEP = 1.1
MIN_MODEL_LEN = 2
# What a refusal reckons with, and a suggestion aims for, where the length was left unset.
USEFUL_LENGTH = 2048
MEMORY_CODES = ("out-of-memory", "cache-too-small")


@dataclass(frozen=True)
class Memory:
    """One rank's. The length, the step and the count of blocks are the same on all."""

    max_model_len: int
    step_tokens: int
    blocks: int
    block_bytes: int
    weights_bytes: int
    activations: dict[str, int]
    reserves: dict[str, int]
    # Ranks that share a device each get what they use, and an equal part of what is left.
    budget_bytes: int
    token_bytes: float  # of weights, read to decode one token

    @property
    def cache_bytes(self) -> int:
        return self.blocks * self.block_bytes

    @property
    def activation_bytes(self) -> int:
        return sum(self.activations.values())

    @property
    def reserve_bytes(self) -> int:
        return sum(self.reserves.values())

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.cache_bytes + self.activation_bytes + self.reserve_bytes


@dataclass(frozen=True)
class Fit:
    """With a `problem`, the ranks show what would be needed."""

    ranks: tuple[Memory, ...]
    longest: int  # that --max-model-len could be
    least_bytes: int  # for one sequence of the ranks' length, on the fullest device
    notes: tuple[str, ...]
    problem: Problem | None


def blocks_to_run(length: int, window: int | None, step_tokens: int) -> int:
    """The most blocks that one sequence holds at once on its way to `length` tokens."""
    if window is None:
        return blocks_for(length)
    # The window and the step's new tokens may each begin partway through a block.
    return min(blocks_for(length), blocks_for(window + step_tokens) + 1)


class Fitter:
    def __init__(
        self,
        settings: Settings,
        graph: Graph,
        binding: Binding,
        footprint: Footprint,
        holdings: Sequence[Holding],
        target: Target,
    ) -> None:
        self.settings, self.graph, self.footprint, self.target = settings, graph, footprint, target
        self.holdings, distinct = holdings, Counter(holdings)
        self.on_cpu = isinstance(target, Cpu)
        # The ranks on each kind of device.
        self.devices = [distinct] if self.on_cpu else [Counter([own]) for own in distinct]
        self.reserves = footprint.reserves(binding.contents.reading_bytes)
        self.may_quantize = not (settings.quantization or binding.contents.format.quantized)
        size = cache(footprint.weight_bytes)
        self.weights = {
            h: sum(s.count * size(s.weight, s.kind) for s in h.weights) for h in distinct
        }
        self.read = {h: sum(s.read * size(s.weight, s.kind) for s in h.weights) for h in distinct}
        self.block = {h: sum(n * footprint.block_bytes(c) for c, n in h.caches) for h in distinct}
        self.wanted = min(settings.max_model_len or graph.max_positions, graph.max_positions)
        self.notes: list[str] = []
        self.budget = self._budget()
        self.costs = cache(self._costs)

    def _budget(self) -> int:
        share, free = self.settings.gpu_memory_utilization, self.target.free_bytes
        if share is None:
            return free
        asked = int(share * self.target.total_bytes)
        if self.settings.kv_cache_memory_bytes is not None:
            self.notes.append("--kv-cache-memory-bytes overrides --gpu-memory-utilization.")
            return free
        if asked > free:
            self.notes.append(
                f"--gpu-memory-utilization {share} is {size_text(asked)}, but only "
                f"{size_text(free)} is free, so that is the budget."
            )
        return min(asked, free)

    def _activations(self, holding: Holding, step_tokens: int) -> dict[str, int]:
        return self.footprint.activations(holding, step_tokens, self.wanted)

    def _costs(self, step_tokens: int) -> list[tuple[int, int, int]]:
        """For each kind of device: its weights, what it works in, and one block of its cache."""

        def working(holding: Holding) -> int:
            return sum((self._activations(holding, step_tokens) | self.reserves).values())

        return [
            (
                sum(ranks * self.weights[own] for own, ranks in device.items()),
                sum(ranks * working(own) for own, ranks in device.items()),
                sum(ranks * self.block[own] for own, ranks in device.items()),
            )
            for device in self.devices
        ]

    def asked_blocks(self) -> int | None:
        asked = self.settings.kv_cache_memory_bytes
        return None if asked is None else asked // max(self.block.values())

    def usable_blocks(self, length: int) -> int:
        return self.settings.max_num_seqs * blocks_for(length)

    def blocks(self, step_tokens: int) -> int:
        """The most that there may be. A cache of the user's size is had whole or not at all."""
        left = [(self.budget - w - working, block) for w, working, block in self.costs(step_tokens)]
        if any(spare < 0 for spare, _ in left):
            return 0
        room, asked = min(spare // block for spare, block in left if block), self.asked_blocks()
        if asked is None:
            return room
        return asked if min(asked, self.usable_blocks(self.wanted)) <= room else 0

    def longest(self, step_tokens: int, limit: int) -> int:
        return bisect_right(
            range(1, limit + 1),
            self.blocks(step_tokens),
            key=lambda length: blocks_to_run(length, self.graph.window, step_tokens),
        )

    def fullest(self, step_tokens: int, blocks: int) -> tuple[int, int, int]:
        """The weights, working memory and cache of the device that needs the most."""
        return max(((w, x, blocks * block) for w, x, block in self.costs(step_tokens)), key=sum)

    def fit(self) -> Fit:
        settings, limit = self.settings, self.graph.max_positions
        given = settings.max_num_batched_tokens
        most = settings.max_num_seqs * self.wanted
        choices = [min(tokens, most) for tokens in ((given,) if given else _STEP_TOKENS)]
        longest = self.longest(choices[-1], limit)
        best = min(longest, self.wanted)
        problem = None
        if best < (self.wanted if settings.max_model_len else MIN_MODEL_LEN):
            step_tokens = choices[-1]
            length = self.wanted if settings.max_model_len else min(limit, USEFUL_LENGTH)
            needed = blocks_to_run(length, self.graph.window, step_tokens)
            blocks = max(needed, min(self.asked_blocks() or 0, self.usable_blocks(self.wanted)))
            problem = self._shortfall(step_tokens, length, blocks, best)
        else:
            enough = best if settings.max_model_len else best / _WORTH_A_SMALLER_STEP
            step_tokens = next(s for s in choices if self.longest(s, self.wanted) >= enough)
            length = self.longest(step_tokens, self.wanted)
            blocks = min(self.blocks(step_tokens), self.usable_blocks(length))
            self._note_choices(length, step_tokens, choices[0], blocks)
        least = self.fullest(choices[-1], blocks_to_run(length, self.graph.window, choices[-1]))
        ranks = self._ranks(length, step_tokens, blocks)
        return Fit(ranks, longest, sum(least), tuple(self.notes), problem)

    def _ranks(self, length: int, step_tokens: int, blocks: int) -> tuple[Memory, ...]:
        spare = (self.budget - sum(self.fullest(step_tokens, blocks))) // len(self.holdings)

        @cache
        def memory(own: Holding) -> Memory:
            activations = self._activations(own, step_tokens)
            working = sum((activations | self.reserves).values())
            total = self.weights[own] + blocks * self.block[own] + working
            return Memory(
                max_model_len=length,
                step_tokens=step_tokens,
                blocks=blocks,
                block_bytes=self.block[own],
                weights_bytes=self.weights[own],
                activations=activations,
                reserves=self.reserves,
                budget_bytes=max(0, total + spare) if self.on_cpu else self.budget,
                token_bytes=self.read[own],
            )

        return tuple(map(memory, self.holdings))

    def _note_choices(self, length: int, step_tokens: int, usual_step: int, blocks: int) -> None:
        if self.settings.max_model_len is None:
            limit = self.graph.max_positions
            why = "the model's limit" if length == limit else f"the longest that fits, of {limit:,}"
            self.notes.append(f"--max-model-len is unset, so it is {length:,}: {why}.")
        if step_tokens < usual_step:
            self.notes.append(
                f"Steps are cut to {step_tokens} tokens, to make room for the context."
            )
        if blocks < (self.asked_blocks() or 0):
            self.notes.append(
                "The cache is smaller than --kv-cache-memory-bytes, because --max-num-seqs "
                "sequences of the full length need no more."
            )

    def _shortfall(self, step_tokens: int, length: int, blocks: int, longest: int) -> Problem:
        shorter = f"Use --max-model-len {longest} or less. " if longest >= MIN_MODEL_LEN else ""
        asked, needed = self.settings.kv_cache_memory_bytes, blocks * max(self.block.values())
        weights, working, cached = self.fullest(step_tokens, blocks)
        if asked is not None and asked < needed and weights + working <= self.budget:
            return Problem(
                "cache-too-small",
                f"The cache cannot hold one sequence of {length:,} tokens",
                found=f"--kv-cache-memory-bytes {asked} ({size_text(asked)})",
                expected=f"at least {needed} ({size_text(needed)})",
                fix=f"{shorter}{'Or raise' if shorter else 'Raise'} --kv-cache-memory-bytes.",
            )
        target = self.target
        remedies = {
            "lower --kv-cache-memory-bytes": asked is not None and weights + working < self.budget,
            "raise --gpu-memory-utilization": self.budget < target.free_bytes,
            "lower --max-num-batched-tokens": step_tokens > _STEP_TOKENS[-1],
            "use --quantization int8 or int4": self.may_quantize,
            "free some memory" if self.on_cpu else "split them over more cards": True,
        }
        advice = ", or ".join(remedy for remedy, helps in remedies.items() if helps)
        each = "" if self.on_cpu else " a card"
        return Problem(
            "out-of-memory",
            "The model does not fit in memory",
            found=f"a budget of {size_text(self.budget)}{each}, of {size_text(target.total_bytes)} "
            f"in all and {size_text(target.free_bytes)} free",
            expected=f"{size_text(weights + working + cached)}: {size_text(weights)} of weights, "
            f"{size_text(cached)} of cache and {size_text(working)} to work in",
            fix=f"{shorter}Or {advice}." if shorter else f"{advice[0].upper()}{advice[1:]}.",
        )
