"""Finds the layout that a module's tensors are in, and records whatever does not fit it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache

from firstlight.checkpoint import StoredTensor
from firstlight.formats.dense import dense_layout
from firstlight.formats.layout import Expected, Format, Layout, Shape, Source, Tensors
from firstlight.graph.weights import FusedExperts, Part

# A problem's code, and the tensor as found and as expected.
Mismatch = tuple[str, str, str]
_Found = tuple[Layout, Tensors] | None


class Matcher:
    def __init__(self, stored: Mapping[str, StoredTensor], stored_format: Format) -> None:
        self.used: set[str] = set()
        self.mismatches: dict[str, list[tuple[str, str]]] = defaultdict(list)
        self._stored, self._format = stored, stored_format
        self._layouts = cache(self._layouts_for)
        self._fused = cache(self._match_fused)

    def source(self, part: Part) -> Source | None:
        """None if something is wrong, which `mismatches` then tells."""
        depth = part.shape[1] if len(part.shape) == 2 else 1
        if part.fused and (pair := self._fused(part.fused.experts)):
            transposed, found = pair[0], pair[2] if part.fused.is_down else pair[1]
            if found is None:
                return None
            slabs = {leaf: t.slab(part.fused.expert, transposed) for leaf, t in found[1].items()}
            return Source(found[0], slabs, part.fused.first_row, part.shape[0], depth)

        layouts = self._layouts(part.leaf, part.shape)
        leaves = {next(iter(layout.expected)) for layout in layouts}
        present = (m for m in part.modules for leaf in leaves if f"{m}.{leaf}" in self._stored)
        module = next(present, part.modules[0])
        found = self._match(layouts, lambda leaf: f"{module}.{leaf}", lambda expected: expected)
        return found and Source(*found, 0, part.shape[0], depth)

    def _layouts_for(self, leaf: str, shape: Shape) -> list[Layout]:
        return [
            dense_layout(leaf, shape),
            *(self._format.layouts(*shape) if len(shape) == 2 else ()),
        ]

    def _match_fused(self, fused: FusedExperts) -> tuple[bool, _Found, _Found] | None:
        """Whether the experts are transposed, and then their gate_up and their down."""

        def name_of(base: str, leaf: str) -> str:
            dotted = f"{base}.{leaf}"
            return dotted if dotted in self._stored else base + leaf.removeprefix("weight")

        for bases in fused.names:
            weights = [self._stored.get(name_of(base, "weight")) for base in bases]
            if any(weights):
                break
        else:
            return None
        shapes = [(2 * fused.width, fused.hidden), (fused.hidden, fused.width)]
        # One of the two may be square, but never both. The first that is not decides for all.
        telling = (
            (w.shape[-2:], s) for w, s in zip(weights, shapes, strict=True) if w and s[0] != s[1]
        )
        transposed = next((found == shape[::-1] for found, shape in telling), False)

        def stacked(expected: Expected) -> Expected:
            flip = -1 if transposed else 1
            return expected._replace(shapes=[(fused.count, *s[::flip]) for s in expected.shapes])

        def match(base: str, shape: Shape) -> _Found:
            layouts = [one for one in self._layouts("weight", shape) if "weight" in one.expected]
            return self._match(layouts, lambda leaf: name_of(base, leaf), stacked)

        return transposed, match(bases[0], shapes[0]), match(bases[1], shapes[1])

    def _match(
        self,
        layouts: list[Layout],
        name_of: Callable[[str], str],
        adapt: Callable[[Expected], Expected],
    ) -> _Found:
        """Takes the layout that fits best: the tensors present decide, not the config."""
        best: tuple[tuple[int, ...], Layout, dict[str, StoredTensor], list[Mismatch]] | None = None
        for layout in layouts:
            tensors, wrong = {}, []
            for leaf, expected in layout.expected.items():
                if (tensor := self._stored.get(name := name_of(leaf))) is not None:
                    tensors[leaf] = tensor
                if mismatch := _compare(name, tensor, adapt(expected)):
                    wrong.append(mismatch)
            leaf, expected = next(iter(layout.expected.items()))
            recognised = leaf in tensors and tensors[leaf].dtype in expected.dtypes
            merit = (recognised, len(tensors), -len(wrong))
            if best is None or merit > best[0]:
                best = merit, layout, tensors, wrong
        assert best is not None
        _, layout, tensors, wrong = best
        self.used.update(tensor.name for tensor in tensors.values())
        for code, found, wanted in wrong:
            self.mismatches[code].append((found, wanted))
        return None if wrong else (layout, tensors)


def _compare(name: str, tensor: StoredTensor | None, expected: Expected) -> Mismatch | None:
    if tensor is None:
        missing = "missing-tensor", f"no {name}", f"{name} {list(expected.shapes[0])}"
        return missing if expected.required else None
    if tensor.dtype not in expected.dtypes:
        return "tensor-type", f"{name} as {tensor.dtype}", f"{name} as {'/'.join(expected.dtypes)}"
    if tensor.shape not in expected.shapes:
        return "tensor-shape", f"{name} {list(tensor.shape)}", f"{name} {list(expected.shapes[0])}"
    return None
