"""Finds what a pasted command asks of the engine: ours, vLLM's or a trainer's."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from firstlight.errors import listing, show
from firstlight.flags import shell
from firstlight.flags.parser import from_variables, is_flag, read_engine_flags
from firstlight.settings import EVERY_OPTION, flag_name

# The words after which a server's flags begin, whatever prompt or launcher came before.
_SERVER = re.compile(
    r"(?:\A|[\n/!])(?:(?:firstlight|vllm|vllm\.entrypoints\.cli\.main)\nserve|firstlight\nplan"
    r"|vllm\.entrypoints\.openai\.api_server|trl\nvllm-serve|vllm-openai(?::[^\n]*)?)(?=\n|\Z)"
)
_TRAINER_MODELS = ("model", "model_name_or_path", "model_id_or_path")
_TRAINER_SPELLINGS = {"max_model_length": "max_model_len"}
_READ_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "NPROC_PER_NODE",
    "NNODES",
    "VLLM_API_KEY",
    "VLLM_CPU_KVCACHE_SPACE",
)


@dataclass
class Pasted:
    given: dict[str, Any]
    serves: bool = True
    gpus: int | None = None  # how many the command says that there are
    notes: list[str] = field(default_factory=list)


def is_command(text: str) -> bool:
    looks_like_one = re.search(r"\s--?[a-z]|(vllm|firstlight)\s+serve|api_server", text)
    return bool(looks_like_one) and not os.path.isdir(text)


def read_command(text: str) -> Pasted:
    # A line that begins with # is a comment, unless that leaves nothing: then it is root's prompt.
    words = list(shell.split_words(text))
    if not any(map(is_flag, words)) and not _server_flags(words):
        words = list(shell.split_words(re.sub(r"(?m)^[ \t]*#", "", text)))
    if (first := _server_flags(words)) is not None:
        pasted = Pasted(read_engine_flags(_one_command(words[first:])))
    elif any(re.match(r"--(use[_-])?vllm", word) for word in words):
        pasted = _read_trainer(words)
    elif words and is_flag(words[0]):  # a container's arguments
        pasted = Pasted(read_engine_flags(_one_command(words)))
    else:
        expected = "`firstlight serve`, `vllm serve`, vLLM's api_server, or --vllm_* flags"
        raise shell.unreadable(show(text), expected, "Paste one of those, or name only the model.")
    variables = {m[1]: m[2] for m in map(shell.ASSIGNMENT.fullmatch, words[:first]) if m}
    pasted.given = from_variables(variables) | pasted.given
    pasted.gpus = _count_gpus(variables, pasted)
    if unread := [
        name
        for name in variables
        if name not in _READ_VARIABLES and f"${name}" not in text.replace("{", "")
    ]:
        pasted.notes.append(f"Variables that were passed over: {listing(unread)}.")
    return pasted


def _server_flags(words: Sequence[str]) -> int | None:
    match = _SERVER.search("\n".join(word.replace("\n", " ") for word in words))
    return match and match.string.count("\n", 0, match.end()) + 1


def _one_command(words: Sequence[str]) -> list[str]:
    return list(takewhile(lambda word: word != shell.BREAK, words))


def _read_trainer(words: Sequence[str]) -> Pasted:
    flags: dict[str, str] = {}
    for word, following in zip(words, [*words[1:], "--"], strict=True):
        if word.startswith("--"):
            name, has_value, value = word[2:].partition("=")
            is_switch = is_flag(following) or following == shell.BREAK
            flags[name.replace("-", "_")] = (
                value if has_value else "true" if is_switch else following
            )
    pasted, passed_over = Pasted({}, serves=False), []
    for flag, value in flags.items():
        name = flag.removeprefix("vllm_")
        name = _TRAINER_SPELLINGS.get(name, name)
        if flag in _TRAINER_MODELS:
            pasted.given["model"] = value
        elif flag.startswith("vllm_") and name in EVERY_OPTION:
            pasted.given[name] = None if value == "None" else value
        elif flag.startswith("vllm_"):
            passed_over.append(f"--{flag}")
    if passed_over:
        pasted.notes.append(f"Left to the trainer: {listing(passed_over)}.")
    if "gpu_memory_utilization" not in pasted.given:
        trainer, share = ("TRL", 0.3) if "model_name_or_path" in flags else ("ms-swift", 0.9)
        pasted.given["gpu_memory_utilization"] = share
        pasted.notes.append(
            f"{flag_name('gpu_memory_utilization')} is {trainer}'s default, {share}."
        )
    pasted.notes.append("What the trainer holds is counted only if --gpu-memory-used gives it.")
    return pasted


def _count_gpus(variables: dict[str, str], pasted: Pasted) -> int | None:
    def number(name: str) -> int:
        value = variables.get(name, "")
        return int(value) if re.fullmatch(r"[0-9]{1,3}", value) else 0

    visible = variables.get("CUDA_VISIBLE_DEVICES", "")
    if pasted.given.get("distributed_executor_backend") == "ray" or "$" in visible:
        return None  # the variables describe only one node
    on_a_node = number("NPROC_PER_NODE") or len(list(filter(None, visible.split(","))))
    return on_a_node * (number("NNODES") or 1) or None
