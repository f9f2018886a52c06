"""From what the user named to a folder on this machine."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

from firstlight.checkpoint.tensors import INDEX_FILE, SINGLE_FILE, weight_files
from firstlight.errors import FirstlightError, refusal, show, suggestion

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "quantize_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.*",
    INDEX_FILE,
]


@dataclass(frozen=True)
class Source:
    """A folder with a model's small files. Its weights may still be on the Hub, as `pending`."""

    folder: Path
    pending: str | None = None

    def fetch_weights(self) -> None:
        if self.pending:
            # The folder is named after its commit, which keeps both downloads to the same one.
            _download(self.pending, self.folder.name, weight_files(self.folder) or [SINGLE_FILE])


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
            )
        return Source(path)
    if model.lower().endswith(".gguf"):
        fix = "Use the model's safetensors release. For a small one, add --quantization int4."
        raise _not_found(model, "a GGUF file", fix)
    if os.path.exists(path):
        raise _not_found(model, "a file", "Name the folder that holds config.json.")
    if not _HUB_NAME.fullmatch(model) or len(model) > 200:
        raise _not_found(model, "no such folder", _nearby(path) + "Check the path.")
    if cached := _cached(model, revision or "main"):
        return Source(cached)
    return Source(_download(model, revision, _SMALL_FILES), pending=model)


def _not_found(model: str, found: str, fix: str) -> FirstlightError:
    what = f"The model {show(model)} cannot be opened"
    expected = "a model's folder, or its name on the Hugging Face Hub"
    return refusal("model-not-found", what, found=found, expected=expected, fix=fix)


def _nearby(path: Path) -> str:
    try:
        return suggestion(str(path), (str(p) for p in path.parent.iterdir() if p.is_dir()))
    except OSError:
        return ""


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


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except errors.GatedRepoError:
        found = "a gated model"
        fix = "Accept its terms on the Hub, then set HF_TOKEN to your access token."
    except errors.RevisionNotFoundError:
        found, fix = f"no revision {show(revision)}", "Correct --revision."
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        found = "no such folder, and no such model on the Hub"
        fix = _nearby(Path(name)) + "Check the spelling. A private model needs HF_TOKEN."
    except Exception as error:  # the HTTP library behind the Hub's client varies with its version
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        found = f"no such folder, and the download failed: {cause[:200]}"
        fix = _nearby(Path(name)) + "Check the spelling, the network and the free disk space."
    raise _not_found(name, found, fix)
