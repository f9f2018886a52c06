"""Batch jobs answer each line once, whatever happens to them."""

import errno
import fcntl
import json
import os
import random
import resource
import shutil
import subprocess
import tracemalloc
from pathlib import Path

import pytest

from firstlight.batch import answers as batch_output
from firstlight.batch import requests as batch_input
from firstlight.checkpoint import versions
from firstlight.cli import run_batch
from firstlight.cli.main import main
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.runs import generate
from tests.support.servers import COMMAND, eventually

RELEASE = Path(__file__).parent / "fixtures/release/0.1.0"


def line(number, **body):
    body = {
        "messages": [{"role": "user", "content": f"café\u2028{number}"}],
        "max_tokens": 6,
    } | body
    row = {"custom_id": f"r{number}", "method": "POST", "url": "/v1/chat/completions", "body": body}
    return json.dumps(row, ensure_ascii=False)


@pytest.fixture
def job(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(run_batch.signal, "signal", lambda *_: None)

    class Job:
        requests, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
        words = ("run-batch", "-i", str(requests), "-o", str(output), "--model", str(tiny))

        def write(self, lines):
            self.requests.write_text("\n".join(lines) + "\n")

        def run(self, *more):
            status = main([*self.words, *map(str, more)])
            self.said = " ".join(capsys.readouterr().err.split())
            return status

        def meanwhile(self, act, rows=5):
            """Acts once, when the next run has written that many rows."""
            add, counts = batch_output.Answers.add, iter(range(1, 10**6))
            monkeypatch.setattr(
                batch_output.Answers,
                "add",
                lambda *all: (add(*all), next(counts) == rows and act()),
            )

        def ids(self):
            return sorted(int(row["custom_id"][1:]) for row in self.rows())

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


def test_a_finished_job_loads_nothing_and_an_extended_one_goes_on(job):
    job.write([line(0)])
    job.run()
    assert job.run() == 0 and "It will start" not in job.said
    job.write([line(0), line(1)])
    assert job.run() == 0 and [row["custom_id"] for row in job.rows()] == ["r0", "r1"]


def test_no_unrelated_file_is_touched(job):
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
    assert refuses(ours, "-i", job.output)
    with job.output.open() as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        assert refuses(b"") and "another job" in job.said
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


def test_checking_both_files_takes_no_memory_for_each_line(tmp_path):
    def peak(count):
        path, output = tmp_path / "in", tmp_path / f"out{count}"
        path.write_text(json.dumps([json.loads(line(n)) for n in range(count)], indent=1))
        tracemalloc.start()
        requests = batch_input.Requests(path)
        answers = batch_output.Answers(output, requests, "model")
        row = {"response": {"body": {}}, "error": None, "fingerprint": "0"}
        for own in requests.while_unchanged():
            answers.add(own, row)
        answers.survey_rows()
        answers.close(False)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert answers.count == count
        return most

    assert peak(3000) - peak(1000) < 4 * 2000  # a list's slot alone takes 8 bytes


# Other hands on the files

LINES = [line(n, max_tokens=2) for n in range(200)]
FEW = ("--max-num-seqs", 2)


def replace(path, data):
    path.with_suffix(".new").write_bytes(data)
    path.with_suffix(".new").replace(path)


@pytest.mark.parametrize(
    "change",
    [
        lambda job: job.write([line(n + 1000, max_tokens=2) for n in range(200)]),
        lambda job: job.write(LINES[::-1]),
        lambda job: job.write(LINES[:100]),
        lambda job: job.write([]),
        lambda job: job.requests.write_text("\n".join(LINES)[:-9]),
        lambda job: replace(job.requests, "\n".join(LINES[1:]).encode()),
        lambda job: job.requests.unlink(),
    ],
    ids=["other", "reordered", "shortened", "emptied", "half written", "replaced", "deleted"],
)
def test_a_rewritten_input_stops_the_job_and_loses_nothing(job, change):
    job.write(LINES)
    job.meanwhile(lambda: change(job))
    assert job.run(*FEW) == 2 and 5 <= len(job.rows()) < 12
    assert "rewritten while the job ran" in job.said or "no such file" in job.said
    before = job.output.read_bytes()
    job.write(LINES)
    assert job.run() == 0 and job.ids() == list(range(200))
    assert job.output.read_bytes().startswith(before)


@pytest.mark.parametrize("rows", [5, 20])
@pytest.mark.parametrize("count", [20, 30])
def test_an_input_that_is_saved_again_or_extended_is_answered_whole(job, count, rows):
    job.write(LINES[:20])
    job.meanwhile(lambda: replace(job.requests, "\r\n".join(LINES[:count]).encode()), rows)
    assert job.run(*FEW) == 0 and job.ids() == list(range(count))
    assert f"answers all {count} lines" in job.said


@pytest.mark.parametrize("rows", [5, 12], ids=["midway", "after the last row"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (Path.unlink, "deleted or moved"),
        (lambda path: path.rename(path.with_suffix(".old")), "deleted or moved"),
        (lambda path: replace(path, path.read_bytes()), "another file has taken its place"),
        (lambda path: os.truncate(path, 700), "has cut it short"),
        (lambda path: path.write_bytes(path.read_bytes() + b'{"id":"bat'), "has written to it"),
    ],
)
def test_an_output_that_is_tampered_with_is_no_success(job, change, cause, rows):
    job.write(LINES[:12])
    job.meanwhile(lambda: change(job.output), rows)
    assert job.run(*FEW) == 2 and cause in job.said and "answers all" not in job.said
    assert job.run() == 0 and job.ids() == list(range(12))


def test_a_row_that_is_overwritten_in_place_is_found_at_the_end(job):
    job.write(LINES[:12])
    job.meanwhile(lambda: job.output.write_bytes(job.output.read_bytes().replace(b":{", b"::", 1)))
    assert job.run(*FEW) == 2 and "a damaged row on line 1" in job.said
    job.output.write_bytes(job.output.read_bytes().partition(b"\n")[2])
    assert job.run() == 0 and job.ids() == list(range(12))


@pytest.mark.parametrize("has_locks", [True, False])
def test_of_two_jobs_on_one_output_only_one_goes_on(job, monkeypatch, has_locks):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", no_locks)
    statuses = []
    job.write(LINES[:12])
    job.meanwhile(lambda: statuses.append(job.run()))
    statuses.append(job.run(*FEW))
    assert sorted(statuses) == [0, 2] and job.ids() == list(range(12))


def test_a_pipe_takes_the_rows_and_a_full_device_is_named(job):
    job.write(LINES[:3])
    reader, writer = os.pipe()
    assert job.run("-o", f"/dev/fd/{writer}") == 0
    os.close(writer)
    with open(reader) as pipe:
        assert len(list(map(json.loads, pipe))) == 3
    assert job.run("-o", "/dev/full") == 2
    assert "a full disk" in job.said and "another file" not in job.said


def test_a_write_that_stops_halfway_names_its_cause_and_resumes(job):
    job.write(LINES[:12])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    job.meanwhile(lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1])), 1)
    try:
        status = job.run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2 and "a limit on the size of one file" in job.said
    assert job.run() == 0 and job.ids() == list(range(12))


def test_a_quota_that_is_reported_late_is_no_success(job, monkeypatch):
    def over_quota(_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    job.write(LINES[:2])
    monkeypatch.setattr(os, "fsync", over_quota)
    assert job.run() == 2 and "a disk quota that is used up" in job.said


# The model


def flip_last_bit(path):
    """In place, keeping the size and the time of modification."""
    status, data = path.stat(), bytearray(path.read_bytes())
    data[-2] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def one_weight(tensors):
    tensors["model.embed_tokens.weight"][200, 50] += 1


@pytest.mark.parametrize(
    ("change", "part"),
    [
        (lambda model: edit_tensors(model, one_weight), "weights"),
        (lambda model: flip_last_bit(model / "model.safetensors"), "weights"),
        (lambda model: edit_json(model / "config.json", rms_norm_eps=0.1), "config"),
        (lambda model: edit_json(model / "generation_config.json", top_k=2), "config"),
        (lambda model: edit_json(model / "tokenizer.json", decoder=None), "tokenizer"),
        (lambda model: edit_json(model / "tokenizer_config.json", eos_token="<s>"), "tokenizer"),
        (lambda model: (model / "chat_template.jinja").write_text("a"), "chat template"),
        (["--chat-template", "{{ 1 }}"], "chat template"),
        (["--hf-overrides.rms_norm_eps", "0.1"], "config"),
        (["--quantization", "int8"], "weights"),
        (["--load-format", "dummy"], "weights"),
    ],
)
def test_another_model_at_the_same_path_is_refused(job, scratch, change, part):
    job.write(LINES[:1])
    assert job.run("--model", scratch) == 0
    ours, flags = job.output.read_bytes(), change if isinstance(change, list) else []
    if not flags:
        change(scratch)
    for count in (1, 2):  # whether or not there is more to do
        job.write(LINES[:count])
        assert job.run("--model", scratch, *flags) == 2 and job.output.read_bytes() == ours
        assert f"differs in its {part} expected" in job.said


def test_the_same_model_elsewhere_goes_on(job, scratch):
    job.write(LINES[:1])
    job.run()
    job.write(LINES[:2])
    assert job.run("--model", scratch, "--max-model-len", 99) == 0 and job.ids() == [0, 1]


def test_large_weights_are_hashed_once_for_each_version(job, scratch, tmp_path, monkeypatch):
    read, digest = [], versions._read_digest
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(versions, "REMEMBERED_BYTES", 100_000)
    monkeypatch.setattr(versions, "_read_digest", lambda p: read.append(p.name) or digest(p))
    for count in (1, 2, 3):
        job.write(LINES[:count])
        assert job.run("--model", scratch) == 0
    assert read.count("model.safetensors") == 1
    flip_last_bit(scratch / "model.safetensors")
    assert job.run("--model", scratch) == 2


def test_weights_that_are_replaced_as_they_load_answer_nothing(job, scratch, monkeypatch):
    def late(startup, start=run_batch.EngineClient.start):
        replace(weights, weights.read_bytes()[:-2] + bytes(2))
        return start(startup)

    weights = scratch / "model.safetensors"
    monkeypatch.setattr(run_batch.EngineClient, "start", late)
    job.write(LINES[:1])
    assert job.run("--model", scratch) == 2 and "changed while the job" in job.said
    assert not job.output.exists()


def test_a_hub_model_is_known_by_its_commit(job, tiny, tmp_path):
    repository = tmp_path / "models--some--model"
    (repository / "refs").mkdir(parents=True)
    (repository / "trees").mkdir()
    for count, commit, status in ((1, "a" * 40, 0), (2, "a" * 40, 0), (3, "b" * 40, 2)):
        shutil.copytree(tiny, repository / "snapshots" / commit, dirs_exist_ok=True)
        (repository / f"trees/{commit}.json").write_text(json.dumps({"files": os.listdir(tiny)}))
        (repository / "refs/main").write_text(commit)
        job.write(LINES[:count])
        assert job.run("--model", "some/model", "--download-dir", tmp_path) == status


def test_each_row_is_bound_to_its_own_adapter(job, tmp_path):
    adapter = shutil.copytree(RELEASE / "adapter", tmp_path / "adapter")
    weights, model = adapter / "adapter_model.safetensors", ("--model", RELEASE / "exports/plain")
    flags = (*model, "--lora-modules", f"tuned={adapter}", *FEW)
    lines = [line(0), *(line(n, model="tuned") for n in range(1, 12))]
    job.write(lines[:2])
    assert job.run(*model) == 0 and "1 with an error" in job.said

    job.write(lines)
    job.meanwhile(lambda: replace(weights, weights.read_bytes()[:-4] + bytes(4)))
    assert job.run(*flags, "--retry-failed") == 2 and f"{weights.name} changed" in job.said
    assert len(job.rows()) == 6
    assert job.run(*flags) == 2 and "differs in its adapter" in job.said
    shutil.copy(RELEASE / "adapter" / weights.name, weights)
    assert job.run(*flags) == 0 and job.ids() == list(range(12))


def test_rows_from_the_first_release_are_known_by_the_models_path(job, tiny, scratch):
    job.write(LINES[:2])
    job.run()
    expected, row = job.answers(), job.rows()[0]
    own = list(batch_input.Requests(job.requests))[int(row["custom_id"][1:])]
    row["id"] = f"batch_req_{own.ordinal}_{own.mark(str(tiny.resolve())):016x}"
    del row["fingerprint"]
    job.output.write_text(json.dumps(row, separators=(",", ":")) + "\n")
    assert job.run("--model", scratch) == 2
    assert job.run() == 0 and job.answers() == expected and "only the name" in job.said
    assert job.run() == 0 and job.run("--quantization", "int8") == 2


# Failed rows, and files that are not lines


def test_failed_rows_are_retried_and_no_others(job):
    lines = [line(0), line("x" * 70), line(2), "{"]
    job.write(lines)
    assert job.run("--max-model-len", 64) == 0 and "2 with an error. --retry-failed" in job.said
    before = job.output.read_bytes()
    good = [text for text in before.splitlines() if not json.loads(text)["error"]]
    job.output.chmod(0o640)
    assert job.run() == 0 and job.run("--retry-failed", "--max-model-len", 9999) == 2
    job.write([*lines[:3], line(3)])
    assert job.run() == 2 and "Add --retry-failed" in job.said
    assert job.output.read_bytes() == before

    assert job.run("--retry-failed") == 0 and "0 with an error" in job.said
    assert len(job.rows()) == 4 and job.output.read_bytes().splitlines()[:2] == good
    assert job.output.stat().st_mode & 0o777 == 0o640 and len(os.listdir(job.output.parent)) == 2


def test_a_retry_keeps_its_link_and_its_lock_and_survives_a_full_disk(job, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    job.output.symlink_to(tmp_path / "real")
    job.write([line(0), line(1, n=0)])
    job.run()
    before = job.output.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert job.run("--retry-failed") == 2 and "a full disk" in job.said
    assert job.output.read_bytes() == before and not list(tmp_path.glob(".*"))
    second = []
    job.meanwhile(lambda: second.append((job.run(), "another job" in job.said)), 1)
    assert job.run("--retry-failed") == 0 and second == [(2, True)] and job.output.is_symlink()


def test_a_job_with_only_errors_is_no_success(job):
    job.write([line(0, model="other"), line(1, model="other")])
    assert job.run() == job.run() == 2 and len(job.rows()) == 2
    assert job.run("--retry-failed", "--served-model-name", "other") == 0


def test_an_array_gives_what_its_lines_do(job, monkeypatch):
    monkeypatch.setattr(batch_input, "_CHUNK", 16)
    requests = [json.loads(line(n)) for n in range(3)]
    job.write(map(json.dumps, requests))
    job.run()
    expected = job.answers()
    for indent, encoding in ((None, "utf-8"), (2, "utf-8-sig"), ("\t", "utf-16")):
        job.output.unlink()
        text = json.dumps(requests, indent=indent, ensure_ascii=False)
        job.requests.write_text(f"\n{text}\n", encoding, newline="\r\n")
        assert job.run() == 0 and job.answers() == expected
    job.requests.write_text(text := json.dumps([*requests, 123456], indent=2))
    assert job.run() == 0 and job.rows()[-1]["error"]["line"] == text.count("\n")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"[\n{line(0)},\n{line(1)}\n", "breaks on line 3"),
        (f"[\n{line(0)}\n{line(1)}\n]", "breaks on line 2"),
        (f"[\n{line(0)},\n\n{line(1)[:-1]},\n]", "breaks on line 5"),
        (f"[{line(0)}]\n[{line(1)}]", "more text after the array that ends on line 1"),
        ('[{"a":' * 10**4, "too deep"),
        (json.dumps(json.loads(line(0)), indent=2), "no request in any; line 1 is '{'"),
        ('{"prompt": "a"}\n{"prompt": "b"}', "2 lines, and no request"),
        ("id,prompt\n1,a", "line 1 is 'id,prompt'"),
        (" \n", "an empty file"),
    ],
    ids=range(9),
)
def test_a_file_of_anything_else_is_refused_whole(job, text, cause):
    job.requests.write_text(text)
    assert job.run() == 2 and cause in job.said and not job.output.exists()
