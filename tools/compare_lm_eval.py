"""Scores one small task with lm-eval on transformers, on Firstlight's server, and as vLLM.

Run it with the Python that has Firstlight. Its argument is an `lm_eval` executable.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.contestants import Firstlight

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPPOSITES = "hot cold up down big small day night fast slow wet dry old new light dark rich poor"
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": [".", "\n"], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write_tasks(folder):
    words = OPPOSITES.split()
    rows = []
    for index, word in enumerate(words):
        choices = sorted({words[index ^ 1], words[index - 4], words[index - 7]})
        label = choices.index(words[index ^ 1])
        rows.append(
            {"word": word, "choices": choices, "label": label, "answer": f" {choices[label]}"}
        )
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}},
        "test_split": "test",
        "doc_to_text": "The opposite of left is right. The opposite of {{word}} is",
    }
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **common, **task}))


def evaluate(lm_eval, folder, backend, arguments):
    output = folder / backend
    command = [lm_eval, "--model", backend, "--model_args", arguments, "--tasks", ",".join(TASKS)]
    command += ["--include_path", folder, "--output_path", output, "--log_samples"]
    command = [sys.executable, "-m", "firstlight", "as-vllm"] * (backend == "vllm") + command
    subprocess.run([*command, "--device", "cpu", "--batch_size", "4"], check=True)
    return {
        name: [
            json.loads(line)["filtered_resps"]
            for path in output.rglob(f"samples_{name}_*")
            for line in path.read_text().splitlines()
        ]
        for name in TASKS
    }


def main(lm_eval):
    server = Firstlight(MODEL, ["--dtype=float32"])
    server.launch()
    try:
        with tempfile.TemporaryDirectory() as temporary:
            write_tasks(folder := Path(temporary))
            url = f"http://127.0.0.1:{server.port}/v1/completions"
            ours = evaluate(lm_eval, folder, "local-completions", f"model={MODEL},base_url={url}")
            theirs = evaluate(lm_eval, folder, "hf", f"pretrained={MODEL},dtype=float32")
            offline = evaluate(lm_eval, folder, "vllm", f"pretrained={MODEL},dtype=float32")
    finally:
        server.close()
    compare(ours, theirs)
    compare(offline, theirs)


def compare(ours, theirs):
    pairs = [
        pair
        for rows in zip(ours["choose"], theirs["choose"], strict=True)
        for pair in zip(*rows, strict=True)
    ]
    worst = max(abs(float(a[0]) - float(b[0])) for a, b in pairs)
    print(f"{len(pairs)} log-likelihoods differ by at most {worst:.1e}")
    assert worst < 1e-3 and all(a[1] == b[1] for a, b in pairs)
    assert ours["write"] == theirs["write"] != []
    print(f"All {len(ours['write'])} generations are the same")


if __name__ == "__main__":
    main(sys.argv[1])
