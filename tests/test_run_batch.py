"""Batch jobs answer each line once, whatever happens to them."""

import fcntl
import json
import random
import subprocess

import pytest

from firstlight.entrypoints import run_batch
from firstlight.entrypoints.cli import main
from tests.support.runs import generate
from tests.support.servers import COMMAND, eventually


def line(number, **body):
    body = {
        "messages": [{"role": "user", "content": f"café\u2028{number}"}],
        "max_tokens": 6,
    } | body
    row = {"custom_id": f"r{number}", "method": "POST", "url": "/v1/chat/completions", "body": body}
    return json.dumps(row, ensure_ascii=False)


@pytest.fixture
def job(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(run_batch.signal, "signal", lambda *_: None)

    class Job:
        requests, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
        words = ("run-batch", "-i", str(requests), "-o", str(output), "--model", str(tiny))

        def write(self, lines):
            self.requests.write_text("\n".join(lines) + "\n")

        def run(self, *more):
            return main([*self.words, *map(str, more)])

        def rows(self):
            return [json.loads(text) for text in self.output.read_bytes().split(b"\n")[:-1]]

        def answers(self):
            return sorted(
                (r["custom_id"], str(r["response"]["body"]["choices"])) for r in self.rows()
            )

    return Job()


def test_rows_are_in_openais_format(job, llm):
    completion = {"prompt": ["the fox", "a"], "temperature": 0}
    job.write(
        [
            line(0, guided_choice=["yes"]),
            json.dumps({"custom_id": "c", "url": "/v1/completions", "body": completion}),
        ]
    )
    assert job.run() == 0
    rows = {row["custom_id"]: row for row in job.rows()}
    assert {(row["error"], row["response"]["status_code"]) for row in rows.values()} == {
        (None, 200)
    }
    assert rows["r0"]["response"]["body"]["choices"][0]["message"]["content"] == "yes"
    texts = [choice["text"] for choice in rows["c"]["response"]["body"]["choices"]]
    assert texts == [generate(llm, p, temperature=0).outputs[0].text for p in completion["prompt"]]


def test_a_bad_line_gets_a_row_with_its_number(job):
    bad = ["{", "[]", '{"url": "/v1/completions"}', line(1, stream=True), line(2, model="x")]
    bad += [
        line(3, n=0),
        line(4).replace("chat/completions", "embeddings"),
        "[" * 10**5,
        "x" * (2**25 + 9),
    ]
    text = "\n".join(["", *bad, line(5)]).encode()
    job.requests.write_bytes(text + b"\n" + line(6).encode("latin-1", "replace"))
    assert job.run() == 0
    errors = {row["error"]["line"]: row for row in job.rows() if row["error"]}
    assert sorted(errors) == [*range(2, 11), 12] and len(job.rows()) == 11
    assert (errors[6]["custom_id"], errors[6]["response"]["status_code"]) == ("r2", 404)
    assert errors[10]["error"]["code"] == "body-too-large"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_how_the_file_was_saved_changes_nothing(job, encoding):
    lines = list(map(line, range(4)))
    job.write(lines)
    job.run()
    expected, first = job.answers(), job.output.read_bytes().partition(b"\n")[0]
    job.output.write_bytes(first + b"\n")
    job.requests.write_bytes(("\r\n" + "\r\n \r\n".join(lines)).encode(encoding))
    assert job.run() == 0 and job.answers() == expected


def test_an_output_cut_at_any_byte_is_completed(job):
    job.write(list(map(line, range(6))))
    job.run()
    whole, expected, rng = job.output.read_bytes(), job.answers(), random.Random(0)
    second = whole.index(b"\n") + 1
    for size in [0, 5, 18, 25, second - 1, second, second + 3, *rng.sample(range(len(whole)), 12)]:
        job.output.write_bytes(whole[:size] + rng.choice([b"", b"\0" * 5000]))
        assert job.run() == 0 and job.answers() == expected
        assert job.output.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, size) + 1])


def test_a_job_that_is_killed_again_and_again_answers_each_line_once(job):
    job.write([line(n, max_tokens=60, ignore_eos=True) for n in range(400)] + [line(0)])
    for more in (1, 40, 40):
        goal = more + (len(job.rows()) if job.output.exists() else 0)
        with subprocess.Popen(
            [*COMMAND, *job.words, "--max-num-seqs=2"], stderr=subprocess.PIPE
        ) as process:
            eventually(lambda goal=goal: job.output.exists() and len(job.rows()) >= goal)
            process.kill()
    assert len(job.rows()) < 401 and job.run() == 0
    resumed = job.answers()
    job.output.unlink()
    assert job.run() == 0 and job.answers() == resumed and len(resumed) == 401


def test_a_finished_job_loads_nothing_and_an_extended_one_goes_on(job, capsys):
    job.write([line(0)])
    job.run()
    capsys.readouterr()
    assert job.run() == 0 and "It will start" not in capsys.readouterr().err
    job.write([line(0), line(1)])
    assert job.run() == 0 and [row["custom_id"] for row in job.rows()] == ["r0", "r1"]


def test_no_unrelated_file_is_touched(job, scratch, capsys):
    job.write([line(0), line(1)])
    job.run()
    ours = job.output.read_bytes()

    def refuses(content, *flags):
        job.output.write_bytes(content)
        return job.run(*flags) == 2 and job.output.read_bytes() == content

    for content in (
        b"notes",
        b'{"id": 1}\n',
        b"\0\0data",
        ours + b"notes",
        ours * 2,
        job.requests.read_bytes(),
    ):
        assert refuses(content)
    assert refuses(ours, "--model", scratch) and refuses(ours, "-i", job.output)
    with job.output.open() as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        assert refuses(b"") and "another job" in capsys.readouterr().err
    job.write([line(0), line(7)])
    assert refuses(ours)


def test_a_refused_job_leaves_no_output(job):
    assert job.run() == 2
    job.write([line(0)])
    assert job.run("--max-model-len", 9999) == 2 and not job.output.exists()


def test_only_a_window_of_the_input_is_held(job, monkeypatch):
    held, start = [], run_batch._Batch._start
    monkeypatch.setattr(
        run_batch._Batch, "_start", lambda b, own: held.append(len(b._pending)) or start(b, own)
    )
    job.write(list(map(line, range(200))))
    assert job.run("--max-num-seqs", 4) == 0 and len(held) == 200 and max(held) <= 8
