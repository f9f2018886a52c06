"""From what the user named to a folder on this machine."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

from firstlight.checkpoint import hub
from firstlight.checkpoint.config import read_json
from firstlight.checkpoint.headers import WeightFiles, find_weights, no_weights, read_headers
from firstlight.checkpoint.hub import HubAccess, Repository
from firstlight.checkpoint.tensors import StoredTensor
from firstlight.errors import FirstlightError, Problem, listing, refusal, show, size_text

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
# These mostly repeat what other files say, so a model can start without them.
_SPARE_FILES = (
    *("special_tokens_map.json", "added_tokens.json", "video_preprocessor_config.json"),
    *("quantize_config.json", "quant_config.json"),
)
_SMALL_FILES = (
    *("config.json", "generation_config.json", "adapter_config.json", "*.safetensors.index.json"),
    *("processor_config.json", "preprocessor_config.json"),
    *("tokenizer.json", "tokenizer_config.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *_SPARE_FILES,
)
_OLDER_TOKENIZER = ("vocab.json", "merges.txt")
# Folders in a repository's cache that list each commit's files: ours, and `hf download`'s.
_LISTINGS = ("listings", "trees")


@dataclass(frozen=True, eq=False)
class Source:
    """A folder with a model's small files. The weights may still be in its `repository`."""

    folder: Path
    repository: Repository | None = None
    # The repository's files at the commit that the folder is named after.
    files: Sequence[str] | None = None
    notes: Sequence[str] = ()
    # The size of each weight file whose header was read from the Hub.
    to_fetch: dict[str, int] = field(default_factory=dict)

    def weights(self) -> WeightFiles:
        return find_weights(self.folder, self.files)

    def absent(self, names: Iterable[str]) -> list[str]:
        """Those that are still to be downloaded."""
        listed = set(self.files or ())
        return [name for name in names if name in listed and not (self.folder / name).exists()]

    def read_headers(self) -> dict[str, StoredTensor]:
        weights, remote = self.weights(), {}
        if self.repository and not weights.names:
            raise no_weights(self.repository.name, weights.unused)
        if self.repository and (lost := sorted(set(weights.names) - set(self.files or ()))):
            raise refusal(
                "missing-file",
                f"Shards of {self.repository.name} are not on the Hub",
                found=f"no {listing(lost)}",
                expected="each file that the index lists",
                fix="Choose another --revision, or another release of the model.",
            )
        if self.repository and (absent := self.absent(weights.names)):
            remote = self.repository.read_openings(self.folder.name, absent)
            self.to_fetch.update({name: opening.file_size for name, opening in remote.items()})
        return read_headers(self.folder, weights, remote)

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
                fix=hub.LARGER_DISK,
            )

    def fetch(self, names: Iterable[str], *, progress: bool = True) -> None:
        if self.repository and (absent := self.absent(names)):
            self.repository.download(self.folder.name, absent, progress=progress)

    def fetch_weights(self) -> None:
        self.fetch(self.weights().names)


def is_hub_name(name: str) -> bool:
    return len(name) <= 200 and bool(_HUB_NAME.fullmatch(name))


def locate(
    model: str, revision: str | None, access: HubAccess | None = None, *, weights: bool = True
) -> Source:
    """Without `weights`, a cached copy counts as whole if it has the small files."""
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
    _refuse_modelscope(model)
    return _from_hub(Repository(model, access or HubAccess()), revision or "main", weights)


def _refuse_modelscope(name: str) -> None:
    """The same name on the Hugging Face Hub may be another model, or a stranger's."""
    if os.environ.get("VLLM_USE_MODELSCOPE", "").strip().lower() in ("1", "true"):
        folder = "./" + name.rpartition("/")[2]
        raise refusal(
            "bad-option",
            "Firstlight does not download from ModelScope",
            found=f"VLLM_USE_MODELSCOPE set, and the name {show(name)}",
            expected="a folder",
            fix=f"Run `pip install modelscope-hub` and `modelscope download {name} --local-dir "
            f"{folder}`, then name {folder}. Or unset the variable to use the Hugging Face Hub.",
        )


def _small_files(files: Sequence[str]) -> list[str]:
    patterns = _SMALL_FILES + _OLDER_TOKENIZER * ("tokenizer.json" not in files)
    return [name for name in files if any(fnmatchcase(name, own) for own in patterns)]


def _is_whole(cached: Source, weights: bool) -> bool:
    """Only a commit's list of files can show it."""
    if cached.files is None or cached.absent(_small_files(cached.files)):
        return False
    return not (weights and cached.absent(cached.weights().names))


def _without_the_hub(cached: Source, name: str, why: Problem) -> Source:
    if cached.files is None:
        note = f"The Hub could not be asked whether {cached.folder} is whole. It is used unchecked."
        return replace(cached, notes=[note])
    lacking = cached.absent(_small_files(cached.files))
    if set(lacking) - set(_SPARE_FILES):
        raise refusal(
            "download-failed",
            f"The cache has only part of {show(name)}",
            found=f"no {listing(lacking)}; and for the rest, {why.found}",
            expected="a whole download",
            fix=f"{why.fix} To make do without, name {shlex.quote(str(cached.folder))}.",
        )
    note = f"The cache lacks {listing(lacking)}, and the Hub could not be asked."
    return replace(cached, notes=[note] if lacking else [])


def _from_hub(repository: Repository, revision: str, weights: bool) -> Source:
    cached = _cached(repository, revision)
    if cached and _is_whole(cached, weights):
        return cached
    try:
        commit, files = repository.list_files(revision)
    except FirstlightError as error:
        if cached is None:
            raise
        return _without_the_hub(cached, repository.name, error.problems[0])
    source = Source(repository.cache / "snapshots" / commit, repository, files)
    _remember(repository.cache / _LISTINGS[0] / f"{commit}.json", json.dumps({"files": files}))
    source.fetch(_small_files(files), progress=False)  # a bar would come before the verdict
    if revision != commit:
        _remember(repository.cache / "refs" / revision, commit)
    return source


def _remember(path: Path, text: str) -> None:
    """Other ranks may be reading it. A cache that cannot be written in only costs a request."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{path.name}.{os.urandom(4).hex()}")
        partial.write_text(text)
        partial.replace(path)


def _cached(repository: Repository, revision: str) -> Source | None:
    ref = repository.cache / "refs" / revision
    try:
        commit = ref.read_text().strip() if ref.is_file() else revision
        if not (commit and (folder := repository.cache / "snapshots" / commit).is_dir()):
            return None
    except (OSError, ValueError):
        return None
    for place in _LISTINGS:
        with contextlib.suppress(FirstlightError, KeyError, TypeError):
            files = read_json(repository.cache / place / f"{commit}.json").values["files"]
            return Source(folder, repository, list(files))
    return Source(folder)
