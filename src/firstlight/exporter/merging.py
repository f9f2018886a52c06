"""What a PEFT adapter does to each tensor of its base model."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from firstlight.checkpoint import Config, StoredTensor, read_json
from firstlight.checkpoint.headers import read_file_header
from firstlight.errors import Problems, listing, show
from firstlight.exporter.reading import ReadTensor
from firstlight.formats import lora
from firstlight.formats.rows import Floats, widen
from firstlight.graph.kinds import FLOAT_TYPES
from firstlight.graph.ops import Graph
from firstlight.graph.weights import FusedExperts, Part, Use

_PREFIX = "base_model.model."
_SIDE = re.compile(r"(.+)\.lora_((?:embedding_)?)([AB])(?:\.default)?(?:\.weight)?")
_WRAPPERS = re.compile(r"\.(base_layer|modules_to_save(\.default)?)(?=\.|$)")


@dataclass(frozen=True)
class Change:
    """B times A, or its transpose. Of `experts`, each has its rows of A and its columns of B."""

    a: StoredTensor
    b: StoredTensor
    scale: float
    is_transposed: bool = False
    experts: int = 1

    def rows(self, own: slice, expert: int = 0) -> Floats:
        rank = self.a.shape[0] // self.experts
        a, b = (t.array().reshape(t.shape[0], -1) for t in (self.a, self.b))
        a, b = a[expert * rank :][:rank], b[:, expert :: self.experts]
        if self.is_transposed:
            left, right = widen(a.T[own], self.a.dtype), widen(b.T, self.b.dtype)
        else:
            left, right = widen(b[own], self.b.dtype), widen(a, self.a.dtype)
        product: Floats = left * np.float32(self.scale) @ right
        return product


def tied_names(graph: Graph) -> tuple[tuple[str, ...], ...]:
    """The embeddings' names and then the head's, if they are one table. Otherwise nothing."""
    names = [name for w in graph.weights if w.use is Use.TABLE for name in w.parts[0].modules]
    heads = tuple(name for name in names if name.endswith("lm_head"))
    return (tuple(name for name in names if name not in heads), heads) if heads else ()


class Merge:
    """Raises unless every tensor of the adapter has a place in the model."""

    def __init__(self, folder: Path, graph: Graph) -> None:
        lora.adapter_identity(folder)
        self.folder, self._config = folder, read_json(folder / lora.CONFIG_FILE)
        lora.check_config(self._config)
        self._changes: dict[object, Change] = {}
        self._wrong: list[tuple[str, str]] = []
        self._parts = {(m, p.leaf): p for w in graph.weights for p in w.parts for m in p.modules}
        self._tied = tied_names(graph)
        self._fused = {
            name.rpartition(".")[0]: part.fused.experts
            for part in self._parts.values()
            if part.fused and not part.fused.expert and part.leaf == "weight"
            for name, _ in part.fused.experts.names
        }
        self.replacements: dict[str, StoredTensor] = {}
        pairs: dict[tuple[str, bool], dict[str, StoredTensor]] = {}
        for tensor in map(ReadTensor._make, read_file_header(folder / lora.WEIGHTS_FILE)):
            name = tensor.name.removeprefix(_PREFIX)
            if side := _SIDE.fullmatch(name):
                pairs.setdefault((side[1], bool(side[2])), {})[side[3]] = tensor
            else:
                self._replace(_WRAPPERS.sub("", name), tensor)
        self._pair_all(pairs)
        if not (self._changes or self.replacements or self._wrong):
            self._wrong.append(("no tensors", "an adapter"))
        problems = Problems()
        if self._wrong:
            base = show(self._config.values.get("base_model_name_or_path"))
            problems.add(
                "adapter-mismatch",
                f"The adapter in {folder} does not fit this model",
                found=listing([self._wrong[0][0]], 1, len(self._wrong) - 1),
                expected=self._wrong[0][1],
                fix=f"Merge it into its own base, {base}.",
            )
        problems.raise_any()

    def __len__(self) -> int:
        return len(self._changes)

    def applied_to(self, stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """With whole modules replaced, and a tied head made its own if the two now differ."""
        found = dict(stored)
        changed = {*self._changes, *(name.removesuffix(".weight") for name in self.replacements)}
        touched = [own for own in self._tied if not changed.isdisjoint(own)]
        stays_tied = self._tied[:1] * self._config.switch("ensure_weight_tying")
        if touched and tuple(touched) != stays_tied:
            names = [[f"{module}.weight" for module in own] for own in self._tied]
            if copies := [found.pop(name) for own in names for name in own if name in found]:
                found |= {own[0]: copies[0]._replace(name=own[0]) for own in names}
        for name, tensor in self.replacements.items():
            module, _, leaf = name.rpartition(".")
            if leaf == "weight" and (part := self._parts.get((module, leaf))):
                # It may be stored under another name, and quantised.
                olds = next((own for own in self._tied if module in own), part.modules)
                kept = [
                    f"{old}.{other}"
                    for old in olds
                    for other in ("bias", "e_score_correction_bias")
                ]
                prefixes = tuple(f"{old}." for old in olds)
                found = {n: t for n, t in found.items() if n in kept or not n.startswith(prefixes)}
            found[name] = tensor
        return found

    def changes(self, part: Part) -> Iterator[tuple[Change, slice, int]]:
        """Each with the part's rows within it, and its expert."""
        # A table that is still tied has no change to its head: `applied_to` would have untied it.
        for module in next((own for own in self._tied if part.modules[0] in own), part.modules):
            if part.leaf == "weight" and module in self._changes:
                yield self._changes[module], slice(0, None, 1), 0
        if (place := part.fused) and (key := (place.experts.names, place.is_down)) in self._changes:
            yield self._changes[key], place.rows(part.shape[0]), place.expert

    def _replace(self, name: str, tensor: StoredTensor) -> None:
        module, _, leaf = name.rpartition(".")
        if part := self._parts.get((module, leaf)):
            if tensor.shape != part.whole_shape or tensor.dtype not in FLOAT_TYPES:
                found = f"{show(name)} {list(tensor.shape)} in {tensor.dtype}"
                return self._wrong.append((found, f"floats in {list(part.whole_shape)}"))
        elif module not in self._fused:
            return self._wrong.append((show(tensor.name), "only tensors that the model has"))
        self.replacements[name] = tensor._replace(name=name)
        return None

    def _pair_all(self, pairs: Mapping[tuple[str, bool], Mapping[str, StoredTensor]]) -> None:
        banks: dict[str, list[tuple[StoredTensor, StoredTensor]]] = {}
        for (wrapped, is_table), pair in pairs.items():
            module, a, b = _WRAPPERS.sub("", wrapped), pair.get("A"), pair.get("B")
            if not (a and b and _are_factors(a, b)):
                shapes = {side: list(tensor.shape) for side, tensor in pair.items()}
                self._wrong.append(
                    (f"{show(module)} with {shapes}", "floats in A [r, _], B [_, r]")
                )
            elif module in self._fused:
                banks.setdefault(module, []).append((a, b))
            elif part := self._parts.get((module, "weight")):
                whole, made = part.whole_shape, (b.shape[0], math.prod(a.shape[1:]))
                wanted = (whole[0], math.prod(whole[1:]))
                if made != wanted[:: -1 if is_table else 1] or len(whole) < 2:
                    self._wrong.append((f"{show(module)} of {list(made)}", str(list(whole))))
                scale = lora.scale_of(self._config, a.shape[0], module, f"{module}.weight")
                self._changes[module] = Change(a, b, scale, is_table)
            else:
                self._wrong.append((show(module), "only modules that the model has"))
        for module, own in banks.items():
            self._pair_experts(module, self._fused[module], own)

    def _pair_experts(
        self, module: str, fused: FusedExperts, pairs: list[tuple[StoredTensor, StoredTensor]]
    ) -> None:
        """PEFT's names do not say which of the two tensors is meant, but its shapes do."""
        wanted = fused.shapes
        made = [(b.shape[0], a.shape[1]) for a, b in pairs]
        telling = [own not in wanted for own in made if own[0] != own[1]]
        if not telling and not _has_settled_axes(self._config):
            expected = "an adapter from PEFT 0.19.1 or later, where a square has a known order"
            return self._wrong.append((f"{show(module)} of {list(made[0])}", expected))
        flip = -1 if any(telling) else 1
        for (a, b), own in zip(pairs, made, strict=True):
            if own[::flip] not in wanted or a.shape[0] % fused.count:
                expected = f"{fused.count} experts of {list(wanted[0])} or {list(wanted[1])}"
                return self._wrong.append((f"{show(module)} of {list(own)}", expected))
            is_down = own[::flip] == wanted[1]
            name = f"{module}.{fused.names[0][is_down].rpartition('.')[2]}"
            scale = lora.scale_of(self._config, a.shape[0] // fused.count, name)
            self._changes[fused.names, is_down] = Change(a, b, scale, flip < 0, fused.count)
        return None


def _are_factors(a: StoredTensor, b: StoredTensor) -> bool:
    floats = a.dtype in FLOAT_TYPES and b.dtype in FLOAT_TYPES
    return floats and len(a.shape) > 1 < len(b.shape) and 0 < a.shape[0] == math.prod(b.shape[1:])


def _has_settled_axes(config: Config) -> bool:
    numbers = re.findall(r"\d{1,6}", config.text("peft_version", "0"))
    return list(map(int, numbers[:3])) >= [0, 19, 1]
