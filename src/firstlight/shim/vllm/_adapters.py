"""What vLLM has and Firstlight does not, or not in that form."""

from __future__ import annotations

import gc
import logging
import os
import secrets
import socket
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import firstlight
from firstlight.checkpoint import HubAccess, locate
from firstlight.flags.scripts import FlexibleArgumentParser as FlexibleArgumentParser
from firstlight.hardware.cluster import interface_addresses
from firstlight.inputs.templates import load_templates
from firstlight.inputs.tokenizer import Tokenizer
from firstlight.offline.hf_tokenizer import HfTokenizer
from firstlight.offline.prompts import PromptType as PromptType
from firstlight.settings import Settings

TextPrompt = TokensPrompt = dict
AsyncLLM = firstlight.AsyncLLMEngine
init_logger = logging.getLogger
_latest = SimpleNamespace(tensor_parallel_size=1)


def random_uuid() -> str:
    return secrets.token_hex(8)


def destroy_model_parallel(shutdown_ray: bool = False) -> None:
    """Scripts call these to free an engine. Here it keeps nothing once it has been deleted."""
    gc.collect()


destroy_distributed_environment = cleanup_dist_env_and_memory = destroy_model_parallel


def get_tokenizer(name: str, *, tokenizer_mode: str = "auto", **options: Any) -> Any:
    """That of transformers if it is installed, and otherwise Firstlight's likeness of it."""
    options.setdefault("cache_dir", options.pop("download_dir", None))
    if find_spec("transformers"):
        import transformers

        return transformers.AutoTokenizer.from_pretrained(name, **options)
    access = HubAccess.of(
        Settings(download_dir=options["cache_dir"], hf_token=options.get("token"))
    )
    folder = locate(str(name), options.get("revision"), access, weights=False).folder
    tokenizer = Tokenizer(folder)
    templates = load_templates(folder, tokenizer, None, {})
    return HfTokenizer(tokenizer, templates, str(name))


def resolve_chat_template(tokenizer: Any, chat_template: str | None = None, **_: Any) -> str | None:
    """None leaves the choice to the tokenizer."""
    return chat_template


class LLM(firstlight.LLM):
    _whole_tokenizer: Any = None

    def get_tokenizer(self) -> Any:
        """Callers may use all of transformers' class, so they get it where it is installed."""
        if not find_spec("transformers"):
            return super().get_tokenizer()
        if self._whole_tokenizer is None:
            settings = self.plan.settings
            own = None if settings.tokenizer else settings.revision
            self._whole_tokenizer = get_tokenizer(
                settings.tokenizer or settings.model,
                revision=settings.tokenizer_revision or own,
                download_dir=settings.download_dir,
                token=settings.hf_token,
            )
            self._stored_template = self._whole_tokenizer.chat_template
        return self._whole_tokenizer

    def _assigned_template(self) -> str | None:
        whole = self._whole_tokenizer
        if whole is None or whole.chat_template == self._stored_template:
            return super()._assigned_template()
        return str(whole.chat_template)


class LLMEngine(firstlight.LLMEngine):
    def __init__(self, model: Any, **options: Any) -> None:
        super().__init__(model, **options)
        _latest.tensor_parallel_size = options.get("tensor_parallel_size") or 1


def get_tp_group() -> SimpleNamespace:
    """A group for the caller's own use, of the ranks that share the latest engine's layers. Every
    rank of the job must ask, the first time."""
    return _group_of(_latest.tensor_parallel_size)


@cache
def _group_of(size: int) -> SimpleNamespace:
    import torch.distributed as dist

    group, _ = dist.new_subgroups(size)
    return SimpleNamespace(device_group=group, world_size=size, rank_in_group=dist.get_rank(group))


def get_ip() -> str:
    """It contacts nothing to find out."""
    outward = (own for own in interface_addresses().values() if not own.startswith("127."))
    return os.environ.get("VLLM_HOST_IP") or next(outward, "127.0.0.1")


def get_open_port() -> int:
    with socket.create_server((get_ip(), 0)) as listener:
        return int(listener.getsockname()[1])


@dataclass
class NCCLTrainerSendWeightsArgs:
    group: Any
    packed: bool = False  # both ends are Firstlight's, and need no packing


class NCCLWeightTransferEngine:
    @staticmethod
    def trainer_init(info: Mapping[str, Any]) -> SimpleNamespace:
        from firstlight.comm.transfer import Transfer

        transfer = Transfer(info["master_address"], info["master_port"], 0, info["world_size"])
        return SimpleNamespace(group=transfer)

    @staticmethod
    def trainer_send_weights(
        iterator: Iterable[tuple[str, Any]], trainer_args: NCCLTrainerSendWeightsArgs
    ) -> None:
        trainer_args.group.group.send(iterator)
