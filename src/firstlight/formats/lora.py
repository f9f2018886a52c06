"""PEFT's LoRA adapters, checked against a model from their headers."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from firstlight.checkpoint import Config, StoredTensor, read_json
from firstlight.checkpoint.config import unreadable
from firstlight.checkpoint.headers import ADAPTER_FILE, no_weights, read_file_header
from firstlight.errors import Problems, listing, show
from firstlight.graph import ops
from firstlight.graph.kinds import FLOAT_TYPES
from firstlight.graph.weights import Weight

if TYPE_CHECKING:
    from firstlight.formats.rows import DenseRows

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", ADAPTER_FILE
_NAME = re.compile(r"base_model\.model\.(.+)\.lora_([AB])(?:\.default)?\.weight")
_MERGE = "Merge the adapter into its base model with PEFT's merge_and_unload, and use that."
_EXPORT = "merge it, with `firstlight export MODEL --lora ADAPTER --output DIR`, and serve that."
# Each makes an adapter more than a product that is added to a layer's output.
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "fan_in_fan_out",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "monteclora_config",
)
# These change the base weights as training begins, so the adapter alone is not the whole change.
_REBASING = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")


class Delta(NamedTuple):
    """Adds scale * expand @ shrink to one part of a weight."""

    part: int
    shrink: StoredTensor
    expand: StoredTensor
    scale: float

    def rows(self, weight: Weight, rank: int) -> tuple[DenseRows, DenseRows]:
        """As `AdapterSlots.weights_beside` lays them out. `weight` may be one rank's share."""
        import numpy as np

        from firstlight.formats.rows import DenseRows, widen

        part, shrink, expand = weight.parts[self.part], self.shrink.array(), self.expand.array()
        if region := part.region:
            own = slice(region.first, region.first + part.shape[region.axis])
            shrink, expand = (shrink[:, own], expand) if region.axis else (shrink, expand[own])
        padded = np.zeros((len(expand), len(weight.parts) * rank), np.float32)
        padded[:, self.part * rank :][:, : len(shrink)] = (
            widen(expand, self.expand.dtype) * self.scale
        )
        return DenseRows(shrink, self.shrink.dtype), DenseRows(padded, "float32")


@dataclass(frozen=True, eq=False)
class Adapter:
    folder: Path
    # It changes whenever the files do, so nothing cached outlives the weights that made it.
    identity: bytes
    rank: int
    deltas: Mapping[str, list[Delta]]  # by the first module of their weight


def adapter_identity(folder: Path) -> bytes:
    digest = hashlib.sha256()
    for path in (folder / CONFIG_FILE, folder / WEIGHTS_FILE):
        try:
            status = path.stat()
        except OSError as error:
            if (folder / "adapter_model.bin").exists() and path.name == WEIGHTS_FILE:
                raise no_weights(folder, ["adapter_model.bin"], WEIGHTS_FILE) from None
            raise unreadable(path, error) from None
        marks = (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
        digest.update(repr(marks).encode())
    return digest.digest()


def check_config(config: Config) -> None:
    if config.text("peft_type", "LORA") != "LORA":
        raise config.refuse("peft_type", "LORA", _MERGE)
    for key in _VARIANTS:
        if config.values.get(key):
            raise config.refuse(key, "plain LoRA", _MERGE)
    if str(config.values.get("init_lora_weights")).lower().startswith(_REBASING):
        raise config.refuse("init_lora_weights", "one that leaves the base weights alone", _MERGE)


def scale_of(config: Config, rank: int, *names: str) -> float:
    """`names` are those that PEFT may have known the module or parameter by."""
    alphas = config.section("alpha_pattern")
    try:
        key = next(
            (k for k in alphas.values for n in names if re.fullmatch(rf"(.*\.)?({k})", n)), None
        )
    except (re.error, RecursionError, OverflowError):
        raise config.refuse("alpha_pattern", "regular expressions as keys") from None
    alpha = config.number("lora_alpha") if key is None else alphas.number(key)
    return alpha / (math.sqrt(rank) if config.switch("use_rslora") else rank)


def _places(graph: ops.Graph) -> dict[str, list[tuple[Weight, int]]]:
    """Each module's parts. It has several where its tensor is declared in slices."""
    places: dict[str, list[tuple[Weight, int]]] = {}
    for weight in (op.weight for op in graph.ops if isinstance(op, ops.Linear)):
        for index, part in enumerate(weight.parts):
            for module in part.modules:
                places.setdefault(module, []).append((weight, index))
    return places


def read_adapter(folder: Path, graph: ops.Graph) -> Adapter:
    identity, config = adapter_identity(folder), read_json(folder / CONFIG_FILE)
    check_config(config)
    places = _places(graph)
    pairs: dict[str, dict[str, StoredTensor]] = {}
    unplaced = []
    for tensor in read_file_header(folder / WEIGHTS_FILE):
        if (match := _NAME.fullmatch(tensor.name)) and match[1] in places:
            pairs.setdefault(match[1], {})[match[2]] = tensor
        elif not any(re.fullmatch(p, match[1]) for p, _ in graph.unused if match):
            unplaced.append(tensor.name)

    deltas: dict[str, list[Delta]] = {}
    wrong = []
    for module, pair in pairs.items():
        weight, part = places[module][0]
        outputs, inputs = weight.parts[part].whole_shape
        shapes = [list(pair[side].shape) if side in pair else None for side in "AB"]
        rank = shapes[0][0] if shapes[0] else 0
        floats = all(tensor.dtype in FLOAT_TYPES for tensor in pair.values())
        if rank and floats and shapes == [[rank, inputs], [outputs, rank]]:
            for weight, part in places[module]:
                delta = Delta(part, pair["A"], pair["B"], scale_of(config, rank, module))
                deltas.setdefault(weight.parts[0].modules[0], []).append(delta)
        else:
            found = f"{module} with A {shapes[0]} and B {shapes[1]}"
            wrong.append((found, f"floats in A [r, {inputs}] and B [{outputs}, r]"))

    problems = Problems()
    if wrong:
        problems.add(
            "adapter-mismatch",
            f"The adapter in {folder} does not fit this model",
            found=listing([wrong[0][0]], 1, len(wrong) - 1),
            expected=wrong[0][1],
            fix=f"Serve it on its own base, {show(config.values.get('base_model_name_or_path'))}.",
        )
    if unplaced or not pairs:
        problems.add(
            "adapter-mismatch",
            f"The adapter in {folder} has tensors that cannot be applied for one request",
            found=listing(map(show, unplaced), 2) or "no tensors",
            expected="LoRA on this model's attention and MLP projections, not on routed experts, "
            "embeddings, the head, kv_b_proj or a vision encoder, and no whole modules",
            fix=f"Check that this is its base model. If so, {_EXPORT}",
        )
    problems.raise_any()
    rank = max(delta.shrink.shape[0] for own in deltas.values() for delta in own)
    return Adapter(folder, identity, rank, deltas)
