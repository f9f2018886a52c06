"""`firstlight plan`: what it reads, and what it prints."""

import ast
import json
import os
import pickle
import pty
import random
import re
import shlex
import socket
import subprocess
from pathlib import Path

import pytest

from benchmarks import full_size
from firstlight import LLM, FirstlightError, StartRefused, plan
from firstlight.cli.main import main
from firstlight.flags.pasted import read_command
from firstlight.hardware.gpu import matching_gpus
from firstlight.planner.report import render
from firstlight.settings import Settings
from firstlight.settings.command import serve_command
from tests.support.servers import COMMAND, firstlight

ROOT = Path(__file__).parent.parent


@pytest.fixture
def qwen(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return full_size.write_config(Path("qwen"), full_size.QWEN2_5_7B)


@pytest.mark.parametrize(
    "text",
    [
        "vllm serve a/b -tp 2 --max-model-len 99",
        "firstlight serve --model a/b -tp=2 --max_model_len 99",
        "$ /opt/env/bin/vllm serve a/b \\\n  -tp 2 \\  \n  --max-model-len 99\n",
        "(env) me@box:~/x$ vllm serve a/b \\\r\n  -tp 2 \\\r\n  --max-model-len 99\r\n",
        "root@box:/# vllm serve a/b\n-tp 2\n--max-model-len\n99",
        "# vllm serve a/b -tp 2 --max-model-len 99",
        "$ vllm serve a/b \\\n> -tp 2 \\\n> --max-model-len 99",
        "vllm serve a/b \\ -tp 2 \\ --max-model-len 99 \\",
        "vllm serve a/b ^\r\n -tp 2 `\r\n --max-model-len 99",
        "```bash\n# it's big\nA=1 B='x y' vllm serve a/b -tp 2 # two\n --max-model-len 99\n```",
        'export M=a; N=99\nvllm serve "$M"/b -tp ${TP:-2} --max-model-len ${N}',
        "cd /x && nohup vllm serve a/b -tp 2 --max-model-len 99 > log 2>&1 &",
        "!vllm serve \u201ca/b\u201d\u00a0-tp 2 \u2014max-model-len 99 2>&1 | tee -a log",
        "python3 -m vllm.entrypoints.openai.api_server --model a/b -tp 2 --max-model-len 99",
        "docker run --gpus all -p 1:2 vllm/vllm-openai:v1 --model a/b -tp 2 --max-model-len 99",
        "--model a/b -tp 2 --max-model-len 99",
        "swift rlhf --model a/b --lr 1 --vllm_tensor_parallel_size 2 --vllm_max_model_len=99",
        "accelerate launch grpo.py --model_name_or_path a/b --use_vllm --vllm_max_model_length 99"
        " --vllm_tensor_parallel_size 2 --vllm_server_port 1 --max_model_len 5",
    ],
)
def test_commands_as_people_paste_them(text):
    settings = Settings.read(read_command(text).given)
    assert (settings.model, settings.ranks, settings.max_model_len) == ("a/b", 2, 99)


def test_a_command_is_never_executed(tmp_path):
    mark = tmp_path / "ran"
    for text in [f"vllm serve $(touch {mark}) -tp 2", f"touch {mark}; vllm serve `touch {mark}`"]:
        assert not plan(text).ok
    assert not mark.exists()


def test_any_text_gives_settings_or_a_refusal():
    rng, outcomes = random.Random(0), set()
    pieces = [*"'\"\\$#;&|<>(){}= \n\r", "vllm serve ", "--model ", "-tp ", "A=", "$A", "--vllm_"]
    for _ in range(3000):
        try:
            Settings.salvage(read_command("".join(rng.choices(pieces, k=12))).given)
            outcomes.add("read")
        except FirstlightError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
    for text in ["A=xx " + "A=$A$A " * 60 + "vllm serve $A", "vllm serve " + "x" * 2**18]:
        assert [problem.code for problem in plan(text).problems] == ["bad-command"]


@pytest.mark.parametrize("model", ["a b/it's", "-x", '$(x) "y" ; #z', "a\\b"])
def test_a_printed_command_means_what_was_planned(model):
    given = {"model": model, "served_model_name": ["n", f"n{model}"], "seed": -5, "dtype": "half"}
    given |= {"enable_prefix_caching": False, "limit_mm_per_prompt": {"image": 1}}
    settings = Settings.read(given)
    assert Settings.read(read_command(serve_command(settings)).given) == settings
    assert any(word.endswith(model) for word in shlex.split(serve_command(settings)))


@pytest.mark.parametrize(
    ("text", "gib", "kernels"),
    [
        ("24GB sm_86", 24 * 14.58 / 16, "Triton for sm_86"),
        ("sm120 31.5GiB", 31.5, "Triton for sm_120"),
        ("49140 MiB, 8.9", 49140 / 1024, "Triton for sm_89"),
        ("32g 7.0", 32 * 14.58 / 16, "PyTorch's ops for sm_70"),
    ],
)
def test_any_gpu_by_its_memory_and_compute_capability(tmp_path, text, gib, kernels):
    folder = full_size.write_config(tmp_path, full_size.QWEN2_5_7B)
    verdict = plan(folder, gpu=text)
    assert verdict.ok and kernels in str(verdict)
    assert verdict.ranks[0].budget_bytes == pytest.approx(gib * 2**30)


@pytest.mark.parametrize("text", ["24GB", "sm_86", "0GB sm_86", "24GB sm_86 sm_90", "24TB 8.6"])
def test_half_a_description_is_no_gpu(tiny, text):
    [problem] = plan(tiny, gpu=text).problems
    assert problem.code == "unknown-gpu" and "compute capability" in problem.fix


@pytest.mark.parametrize(
    ("name", "gpu"),
    [
        ("RTX 3090", "RTX 3090 24GB"),
        ("NVIDIA GeForce RTX 4060 Ti", "RTX 4060 Ti 8GB"),
        ("rtx4060ti-16g", "RTX 4060 Ti 16GB"),
        ("Tesla V100-SXM2-32GB", "V100 32GB"),
        ("NVIDIA A100-SXM4-80GB", "A100 80GB SXM"),
        ("A100 80GB PCIe", "A100 80GB PCIe"),
        ("a100 40 GiB", "A100 40GB"),
        ("NVIDIA H100 80GB HBM3", "H100 80GB SXM"),
        ("h20", "H20 96GB"),
        ("H200", "H200 141GB"),
        ("A10", "A10 24GB"),
        ("L4", "L4 24GB"),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "RTX 4070 Ti Super 16GB"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX 6000 Ada 48GB"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX PRO 6000 96GB"),
        ("NVIDIA A800-SXM4-80GB", "A800 80GB"),
        ("NVIDIA H100 NVL", "H100 NVL 94GB"),
        *((unknown, None) for unknown in ("L2", "A100 60GB", "RTX 3080 Ti", "406", "")),
    ],
)
def test_gpu_names(name, gpu):
    assert next((match.name for match in matching_gpus(name)), None) == gpu


def test_visible_devices_count_as_the_gpus_unless_gpus_is_given(qwen):
    command = f"CUDA_VISIBLE_DEVICES=2,3 vllm serve {qwen} -tp 4"
    assert plan(command, gpu="A40").command == "firstlight serve qwen --tensor-parallel-size 2"
    assert plan(command, gpu="A40", gpus=4).ok


def test_typos_and_a_busy_port_are_corrected_together(tiny, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert main(["plan", str(tiny), "--max-modle-len", "5000", "--port", port, "--json"]) == 2
        verdict = json.loads(capsys.readouterr().out)
        assert [p["code"] for p in verdict["problems"]] == ["unknown-option", "port-unavailable"]
        assert "--max-model-len 1024" in verdict["command"] and plan(verdict["command"]).ok


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("", "no-model"),
        ("qwen --gpu K80", "unknown-gpu"),
        ("qwen --gpus 2", "bad-option"),
        ("qwen --gpu T4 --gpu-memory-used 1317", "bad-option"),
        ("qwen --gpu T4 --gpu-memory-used 20GiB", "bad-option"),
        ("qwen --gpu T4 -tp 1024 -pp 2", "bad-option"),
        ("qwen other", "stray-argument"),
        ("'ls -l'", "bad-command"),
        ("'vllm serve \"qwen'", "bad-command"),
        ("'vllm serve /elsewhere/qwen'", "model-not-found"),
    ],
)
def test_json_is_printed_whatever_is_wrong(qwen, capsys, line, code):
    assert main(["plan", *shlex.split(line), "--json"]) == 2
    assert [p["code"] for p in json.loads(capsys.readouterr().out)["problems"]] == [code]


def test_llm_raises_the_problems_that_plan_returns(tiny):
    options = {"max_model_len": 5000, "dtyp": "half", "quantization": "awq"}
    with pytest.raises(StartRefused) as caught:
        LLM(tiny, **options)
    verdict = plan(tiny, **options)
    assert caught.value.problems == verdict.problems and len(verdict.problems) == 3
    assert caught.value.verdict.command == verdict.command and "float16" in verdict.command
    assert pickle.loads(pickle.dumps(caught.value)).problems == verdict.problems


def test_a_config_alone_is_planned_but_not_served(qwen, refused):
    assert plan(qwen, gpu="H100").ok and "no-weights" in refused(qwen)
    (qwen / "pytorch_model.bin").touch()
    assert "no-weights" in [problem.code for problem in plan(qwen, gpu="H100").problems]


def test_the_decode_ceiling_is_bandwidth_over_the_weights_that_a_token_reads(qwen, tmp_path):
    def ceiling(folder, **options):
        text = str(plan(folder, gpu="H200", **options))
        return int(re.search(r"at most ([\d,]+) tokens/s", text)[1].replace(",", ""))

    read = 2 * (7_615_616_512 - 152064 * 3584)  # one row of the table is next to nothing
    assert ceiling(qwen) == ceiling(qwen, pipeline_parallel_size=2) == round(4800e9 / read)
    assert ceiling(qwen, tensor_parallel_size=2) == pytest.approx(2 * 4800e9 / read, rel=0.01)
    mixture = full_size.write_config(tmp_path / "moe", full_size.QWEN3_VL_30B)
    assert ceiling(mixture) == pytest.approx(4800e9 / (2 * 3.05e9), rel=0.02)


@pytest.mark.parametrize(
    "options",
    [{}, {"gpu": "T4"}, {"tensor_parallel_size": 7, "pipeline_parallel_size": 3, "dtyp": "x"}],
)
def test_the_report_fits_80_columns(qwen, options):
    verdict = plan(qwen, **{"gpu": "3090", "gpu_memory_used": "1317MiB"} | options)
    coloured = re.sub(r"\x1b\[[\d;]*m", "", render(verdict, colour=True))
    assert max(map(len, (str(verdict) + "\n" + coloured).splitlines())) <= 80


def test_colour_is_for_terminals_and_names_cannot_steer_one(qwen):
    name = qwen.rename("q\x1b[2J")
    piped = firstlight("plan", "-", "--gpu", "3090", input=f"vllm serve '{name}'")
    assert piped.returncode == 0 and "\x1b" not in piped.stdout and "###" in piped.stdout
    ours, theirs = pty.openpty()
    env = {k: v for k, v in os.environ.items() if k != "NO_COLOR"} | {"TERM": "xterm"}
    subprocess.run([*COMMAND, "plan", name, "--gpu=3090"], stdout=theirs, env=env, check=True)
    shown = os.read(ours, 2**16).decode()
    assert shown.startswith("\x1b[1;32mIt will start") and "\x1b[2J" not in shown


def test_the_docs_list_every_problem_code():
    def literals(path):
        nodes = ast.walk(ast.parse(path.read_text()))
        for node in nodes:
            maker = isinstance(node, ast.Call) and ast.unparse(node.func)
            if maker in ("refusal", "Problem", "problems.add") and node.args:
                yield from re.findall(r"'([a-z-]+)'", ast.unparse(node.args[0]))

    from firstlight.formats.contents import _WHAT

    raised = {code for path in (ROOT / "src").rglob("*.py") for code in literals(path)}
    listed = re.findall(r"(?m)^\| `([a-z-]+)` \|", (ROOT / "docs/problems.md").read_text())
    assert sorted(listed) == sorted(raised | set(_WHAT))
