"""From what the user named to a folder on this machine."""

from __future__ import annotations

import os
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from firstlight.checkpoint import hub
from firstlight.checkpoint.headers import INDEX_FILE, SINGLE_FILE, read_headers, weight_files
from firstlight.checkpoint.tensors import StoredTensor
from firstlight.errors import refusal, show, size_text

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "quantize_config.json",
    "*processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/tool_use.jinja",
    INDEX_FILE,
]


@dataclass(frozen=True, eq=False)
class Source:
    """A folder with a model's small files. Its weights may still be on the Hub, as `pending`."""

    folder: Path
    pending: str | None = None
    # The size of each weight file whose header was read from the Hub.
    to_fetch: dict[str, int] = field(default_factory=dict)

    def read_headers(self) -> dict[str, StoredTensor]:
        if not self.pending:
            return read_headers(self.folder)
        names = weight_files(self.folder) or [SINGLE_FILE]
        absent = [name for name in names if not (self.folder / name).exists()]
        # The folder is named after its commit, which keeps every request to the same one.
        remote = hub.read_openings(self.pending, self.folder.name, absent)
        self.to_fetch.update({name: opening.file_size for name, opening in remote.items()})
        return read_headers(self.folder, remote)

    def check_disk(self) -> None:
        if not self.to_fetch:
            return
        begun = sum(path.stat().st_size for path in self.folder.glob("../../blobs/*.incomplete"))
        needed, free = sum(self.to_fetch.values()) - begun, shutil.disk_usage(self.folder).free
        if needed > free:
            raise refusal(
                "disk-full",
                "The download does not fit on the disk",
                found=f"{size_text(free)} free in {self.folder.parents[2]}",
                expected=size_text(needed),
                fix="Free some space, or set HF_HOME to a folder on a larger disk.",
            )

    def fetch_weights(self) -> None:
        if self.pending:
            hub.download(self.pending, self.folder.name, weight_files(self.folder) or [SINGLE_FILE])


def is_hub_name(name: str) -> bool:
    return len(name) <= 200 and bool(_HUB_NAME.fullmatch(name))


def locate(model: str, revision: str | None) -> Source:
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        if revision:
            raise refusal(
                "bad-option",
                "A folder has no revisions",
                found=f"--revision {show(revision)} with the folder {path}",
                expected="--revision only with a Hub name",
                fix="Leave --revision out.",
                changes={"revision": None},
            )
        return Source(path)
    if model.lower().endswith(".gguf"):
        fix = "Use the model's safetensors release. For a small one, add --quantization int4."
        raise hub.not_found(model, "a GGUF file", fix)
    if os.path.exists(path):
        raise hub.not_found(model, "a file", "Name the folder that holds config.json.")
    if not is_hub_name(model):
        raise hub.not_found(model, "no such folder", hub.nearby(path) + "Check the path.")
    if cached := _cached(model, revision or "main"):
        return Source(cached)
    return Source(hub.download(model, revision, _SMALL_FILES), pending=model)


def _cached(name: str, revision: str) -> Path | None:
    """A complete download in the Hub's cache. Finding it here saves an import and the network."""
    env = os.environ.get
    home = env("HF_HOME") or os.path.join(env("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = env("HF_HUB_CACHE") or env("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    repo = Path(os.path.expanduser(cache)) / ("models--" + name.replace("/", "--"))
    try:
        ref = repo / "refs" / revision
        folder = repo / "snapshots" / (ref.read_text().strip() if ref.is_file() else revision)
        weights = weight_files(folder) or [SINGLE_FILE]
        needed = ["config.json", "tokenizer.json", "tokenizer_config.json", *weights]
        return folder if all((folder / file).exists() for file in needed) else None
    except (OSError, ValueError):
        return None
