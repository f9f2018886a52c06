"""An export from end to end: planned and checked first, and checked again before it appears."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from firstlight.checkpoint import locate, read_json
from firstlight.engine.adapters import locate_adapter
from firstlight.engine.survey import Survey
from firstlight.errors import Problems
from firstlight.exporter import files
from firstlight.exporter.merging import Merge
from firstlight.exporter.recipe import Recipe
from firstlight.formats import read_quantization
from firstlight.formats.convert import check_zero_tensors
from firstlight.hardware import probe_cpu
from firstlight.models import build_graph
from firstlight.planner.memory import MEMORY_CODES
from firstlight.settings import Settings

_COMPANIONS = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *("chat_template.*", "additional_chat_templates/*", "*processor_config.json"),
    *("generation_config.json", "LICENSE*", "NOTICE*"),
    # What config.json's auto_map points other engines to. It is copied, never run.
    *("configuration_*.py", "modeling_*.py", "tokenization_*.py"),
)


def _check(model: str, revision: str | None = None, tokenizer: str | None = None) -> Problems:
    """All that `serve` would check, but for this machine's memory."""
    settings = Settings(model=model, revision=revision, tokenizer=tokenizer)
    found = Survey(to_run=True).examine(settings, probe_cpu())
    return Problems(problem for problem in found.problems if problem.code not in MEMORY_CODES)


def _companions(folder: Path) -> Iterator[tuple[str, Path]]:
    every = (path for pattern in _COMPANIONS for path in folder.glob(pattern))
    return ((str(path.relative_to(folder)), path) for path in every if path.is_file())


class Export:
    """Making one reads only headers, and raises every problem that it finds."""

    def __init__(
        self,
        model: str,
        output: str,
        lora: str | None,
        quantization: str | None,
        revision: str | None,
    ) -> None:
        self.output, problems = Path(os.path.abspath(os.path.expanduser(output))), Problems()
        self.merge, size = None, 0
        with problems.gather():
            self._source = source = locate(model, revision)
            adapter = locate_adapter(lora) if lora else None
            has_tokenizer = adapter and (adapter / "tokenizer.json").exists()
            problems.extend(_check(model, revision, str(adapter) if has_tokenizer else None))
            config, stored = read_json(source.folder / "config.json"), source.read_headers()
            if adapter:
                self.merge = Merge(adapter, build_graph(config, stored))
            settings = read_quantization(source.folder, config)
            self.recipe = Recipe(config, settings, stored, self.merge, quantization)
            size = files.bytes_of(self.recipe.pieces)
        with problems.gather():
            files.check_output(self.output, size)
        Problems(dict.fromkeys(problems)).raise_any()  # the check and the recipe may find the same
        self.size, self.notes = size, list(self.recipe.notes)
        # Training may change the template or the tokens, and saves them with the adapter.
        trained = dict(_companions(adapter)) if adapter else {}
        self._companions = dict(_companions(source.folder)) | trained
        if trained:
            self.notes.append(f"Taken from the adapter's folder: {', '.join(sorted(trained))}.")

    def run(self, advance: Callable[[int], None]) -> None:
        """`advance` is told of each count of bytes that is written."""
        self._source.fetch_weights()
        check_zero_tensors(self.recipe.contents)
        with files.appearing(self.output) as folder:
            files.write_weights(folder, self.recipe.pieces, advance)
            for name, path in self._companions.items():
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, folder / name)
            (folder / "config.json").write_text(json.dumps(self.recipe.config, indent=2) + "\n")
            _check(str(folder)).raise_any()
