"""On the cpu backend, nothing around a request changes a bit of its answer."""

import pytest

from tests.support.matrix import ISAS, cases
from tests.support.runs import answers_by_situation

MODELS = [
    ("llama3", {}),
    ("llama2", {"dtype": "float16"}),
    ("mistral", {"quantization": "int8", "kv_cache_dtype": "fp8"}),
    ("qwen2", {"dtype": "float32"}),
    ("qwen3", {"quantization": "int4", "quantize_activations": False}),
    ("qwen2-moe", {"quantization": "fp8"}),
    ("granite-moe", {}),
    ("deepseek-v2", {"quantization": "int4"}),
    ("deepseek-v3", {"kv_cache_dtype": "fp8"}),
    ("gemma3", {"quantization": "int8"}),
    ("qwen3.5", {}),
    ("qwen3-next", {"quantization": "int4"}),
]


@pytest.mark.parametrize(
    ("model", "isa"),
    # The models take turns with the instruction sets.
    cases(MODELS, ISAS, quick=lambda model, isa: isa == ISAS[MODELS.index(model) % len(ISAS)]),
    ids=str,
)
def test_same_bits_in_every_situation(variant, model, isa):
    name, options = model
    answers = answers_by_situation(variant(name), cpu_isa=isa, **options)
    assert [name for name, answer in answers.items() if answer != answers["alone"]] == []
    assert len(set(answers["alone"])) == len(answers["alone"])
