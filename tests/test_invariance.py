"""On the cpu backend, nothing around a request changes a bit of its answer."""

import pytest

from tests.support.runs import answers_by_situation


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("llama3", "bfloat16"),
        ("llama2", "float16"),
        ("mistral", "bfloat16"),
        ("qwen2", "float32"),
        ("qwen3", "bfloat16"),
    ],
)
def test_same_bits_in_every_situation(variant, name, dtype, isa):
    answers = answers_by_situation(variant(name), dtype=dtype, cpu_isa=isa)
    assert [name for name, answer in answers.items() if answer != answers["alone"]] == []
    assert len(set(answers["alone"])) == len(answers["alone"])
