"""Everything reads a model through its Checkpoint, and in the same way."""

import json
from fnmatch import filter as matching

import numpy as np

from firstlight import LLM
from firstlight.checkpoint import Folder
from firstlight.checkpoint.headers import read_file_header
from firstlight.hardware import probe_cpu
from firstlight.settings import Settings
from firstlight.startup import survey
from tests.support.checkpoints import edit_json
from tests.support.quantized import TOKENS, producers_checkpoint
from tests.support.runs import logprobs_of


class OneFile(Folder):
    """Like a GGUF file, it has none of a folder's files on the disk."""

    def __init__(self, place, texts, weights):
        super().__init__(place)
        vars(self).update(texts=texts, file=weights)

    def has(self, name):
        return name in self.texts

    def find(self, pattern):
        return sorted(matching(self.texts, pattern))

    def text(self, name):
        return self.texts[name]

    def read_headers(self):
        return {tensor.name: tensor for tensor in read_file_header(self.file)}


def test_a_model_is_examined_alike_whatever_holds_it(scratch, tmp_path_factory, monkeypatch):
    edit_json(scratch / "generation_config.json", temperature=0.25)
    (scratch / "additional_chat_templates").mkdir()
    (scratch / "additional_chat_templates/tool_use.jinja").write_text("tools")

    def examine():
        found = survey.Survey(True).examine(Settings(model=str(scratch)), probe_cpu())
        assert not list(found.problems) and found.plan.binding.contents.source
        templates = found.templates.plain.source, found.templates.with_tools.source
        tokens = found.tokenizer.encode("the fox"), found.tokenizer.eos_token_id
        return found.plan.memory.weights_bytes, found.generation, templates, tokens, found.notes

    expected = examine()
    files = (path for path in scratch.rglob("*") if path.suffix in (".json", ".jinja"))
    texts = {str(path.relative_to(scratch)): path.read_text() for path in files}
    held = OneFile(tmp_path_factory.mktemp("empty"), texts, scratch / "model.safetensors")
    monkeypatch.setattr(survey, "locate", lambda *_: held)
    assert examine() == expected


def test_reloading_reads_the_config_under_the_same_overrides(tmp_path):
    folder, _ = producers_checkpoint("awq-dense", tmp_path)
    label = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=...)
    llm = LLM(folder, max_logprobs=-1, hf_overrides={"quantization_config": label})
    before = logprobs_of(llm, TOKENS, 1)[1]
    llm.collective_rpc("reload_weights")
    assert np.array_equal(logprobs_of(llm, TOKENS, 1)[1], before)
