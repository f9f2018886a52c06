"""Programs written against a release keep working, and what it stored still opens.

Each folder in `fixtures/release` was written by that release, through `tools/pin_release.py`.
Additions pass. Neither those folders, nor this file, nor its probes change to suit new code.
"""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests import release_probes as probes

ROOT = Path(__file__).parents[1]
RELEASES = sorted((ROOT / "tests/fixtures/release").iterdir())


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    pinned = json.loads((request.param / "pinned.json").read_text())
    return SimpleNamespace(folder=request.param, model=request.param / "exports/plain", **pinned)


@pytest.fixture(scope="module")
def server(release):
    with probes.serving(release.folder) as server:
        yield server


def missing(pinned, found):
    return sorted(set(pinned) - set(found))


def takes_every_call(old, new):
    """Whether each call that suited one signature means the same to the other."""

    def parts(words):
        end = next((i for i, word in enumerate(words) if word[0] == "*"), len(words))
        nameless = words.index("/") if "/" in words else 0
        named = [word.partition("=")[::2] for word in words if word[0] not in "*/"]
        count = end - ("/" in words)
        return named[:count], dict(named[nameless:]), nameless

    (old_places, old_names, nameless), (new_places, new_names, _) = parts(old), parts(new)
    pairs = zip(old_places, new_places, strict=False)
    added = {*new_names, *dict(new_places[len(old_places) :])} - {*old_names}
    added -= dict(new_places[:nameless]).keys()
    return (
        len(old_places) <= len(new_places)
        and all(was[1] in ("", now[1]) for was, now in pairs)
        and [n for n, _ in old_places[nameless:]]
        == [n for n, _ in new_places[nameless : len(old_places)]]
        and all(n in new_names and was in ("", new_names[n]) for n, was in old_names.items())
        and all((dict(new_places) | new_names)[name] for name in added)
        and {"*args", "**kwargs"} & {*old} <= {*new}
    )


def changes(pinned, found):
    def holds(was, now):
        if isinstance(was, list) and isinstance(now, list):
            return takes_every_call(was, now)
        return was in (None, now)

    return {
        name: (was, found.get(name, "gone"))
        for name, was in pinned.items()
        if name not in found or not holds(was, found[name])
    }


@pytest.mark.parametrize(
    ("old", "new", "holds"),
    [
        ("a b=1", "a b=1 c=2 * d=3 **kwargs", True),
        ("a * b=1", "a=0 b=1", True),
        ("a / b", "x b", True),
        ("* a b", "* b a", True),
        ("a b=1", "a c=2 b=1", False),
        ("a b=1", "a b=2", False),
        ("a b=1", "a b", False),
        ("a b=1", "a * b=1", False),
        ("a b=1", "x b=1", False),
        ("a b=1", "a / b=1", False),
        ("a", "a b", False),
        ("a", "a * b", False),
        ("a * b=1", "a", False),
        ("a **kwargs", "a", False),
    ],
)
def test_what_counts_as_a_changed_signature(old, new, holds):
    assert takes_every_call(old.split(), new.split()) == holds


def test_exported_names(release):
    assert changes(release.python, probes.python_surface(release.model)) == {}


def test_the_vllm_shim(release):
    assert changes(release.shim, probes.shim_surface(release.shim_modules)) == {}
    server = [sys.executable, "-m", "vllm.entrypoints.openai.api_server"]
    command_line = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve"]
    for program in (["vllm", "serve"], server, command_line):
        usage = probes.succeeds([*probes.COMMAND, "as-vllm", *program, "--help"])
        assert "--max-model-len" in usage


def test_commands(release):
    calls = [["--version"], ["-v"], ["--help"], ["-h"], ["serve", "--help=port"]]
    calls += [[command, flag] for command in release.flags for flag in ("--help", "-h")]
    assert [words for words in calls if probes.run_here(*words)[0] != 0] == []


def test_flags_in_each_spelling(release):
    lost = []
    for command, flags in release.flags.items():
        assert probes.faults_in(command, "--yyyy=") == ["unknown-option"]
        for flag, (shortest, *spellings) in flags.items():
            spellings += [flag[:end] for end in range(len(shortest), len(flag))]
            if "unknown-option" in probes.faults_in(command, f"{flag}="):
                lost.append(f"{command} {flag}")
            elif not probes.all_mean(flag, command, *spellings):
                wrong = [word for word in spellings if not probes.all_mean(flag, command, word)]
                lost.append(f"{command} {flag} as {' '.join(wrong)}")
    assert lost == []


def test_values_of_flags(release):
    faults = {
        (command, *words): codes
        for command, *words in release.values
        if (codes := probes.faults_in(command, *words))
    }
    assert faults == {}


def test_the_plan_as_json(release):
    assert missing(release.plan, probes.plan_keys(release.model)) == []


def test_routes_and_their_fields(release, server):
    found = [probes.fields_of(schema, route) for route, schema in server.schemas().items()]
    assert missing(release.fields, set().union(*found)) == []


def test_values_of_fields(release, server):
    refused = {
        f"{route} {name} {value}": reply
        for route, (base, values) in release.field_values.items()
        for name, value in values
        if (reply := server.send(route, base | {name: value}))[0] != 200
    }
    assert refused == {}


def test_replies_and_then_metrics(release, server):
    assert missing(release.replies, probes.replies(server, release.requests)) == []
    assert missing(release.metrics, server.metrics()) == []


def test_the_config_file_means_what_it_did(release, server):
    cards = server.send("GET /v1/models")[1]["data"]
    assert [[card["id"], card["max_model_len"]] for card in cards] == release.models
    found = server.send("GET /server_info")[1]["vllm_config"]["model_config"]
    assert {name: found.get(name) for name in release.model_config} == release.model_config


def test_problem_codes(release):
    assert missing(release.codes, probes.quoted_words()) == []


def test_make_targets(release):
    assert missing(release.make_targets, probes.make_targets(ROOT)) == []


def test_each_kind_of_export_gives_the_same_logprobs(release):
    for name, expected in release.logprobs.items():
        found = probes.logprobs_from(release.folder / "exports" / name)
        assert found == pytest.approx(expected, abs=1e-3), name


def test_a_half_done_batch_is_finished(release, tmp_path):
    output = Path(shutil.copy(release.folder / "batch/half-done.jsonl", tmp_path))
    before = output.read_bytes()
    rows = probes.run_batch(release.folder, output)
    assert output.read_bytes().startswith(before[: before.rindex(b"\n")])
    assert len(rows) == len(release.answers) and probes.answers_in(rows) == release.answers
    assert missing(release.batch_keys, probes.keys_of(rows[before.count(b"\n") :])) == []
