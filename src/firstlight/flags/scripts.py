"""An engine's options as flags of a script's own `argparse` parser."""

from __future__ import annotations

import argparse
import json
import sys
from typing import Any

from firstlight.flags.parser import SEVERAL, SHORT, with_key
from firstlight.settings import EVERY_OPTION, OPTIONS, Settings, flag_name, values
from firstlight.settings.option import Option, opposites

# vLLM's EngineArgs lacks these, so scripts are free to define them: they belong to its server, or
# are common words.
_NOT_AN_ENGINES = """
    backend device task host port uds root_path middleware api_key api_server_count headless grpc
    grpc_port ssl_keyfile ssl_certfile ssl_ca_certs ssl_cert_reqs ssl_ciphers enable_ssl_refresh
    allowed_origins allowed_methods allowed_headers allow_credentials uvicorn_log_level
    disable_uvicorn_access_log disable_fastapi_docs disable_frontend_multiprocessing max_log_len
    lora_modules chat_template chat_template_content_format default_chat_template_kwargs
    trust_request_chat_template response_role reasoning_effort_map return_tokens_as_token_ids
    enable_auto_tool_choice tool_call_parser tool_parser_plugin tool_server
    exclude_tools_when_tool_choice_none enable_force_include_usage max_queued_requests
    request_memory_bytes read_timeout strict_request_fields log_level num_speculative_tokens
""".split()  # noqa: SIM905
ENGINE_OPTIONS = {name: own for name, own in EVERY_OPTION.items() if name not in _NOT_AN_ENGINES}


def _converter(option: Option) -> Any:
    def convert(text: str) -> Any:
        try:
            return None if values.is_unset(text) else option.read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"expected {error}") from None

    return convert


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """Only Firstlight's own options are converted, and shown by --help."""
    group = parser.add_argument_group("engine options")
    for name, option in ENGINE_OPTIONS.items():
        flag, is_own = flag_name(name), name in OPTIONS
        how: dict[str, Any] = {"type": _converter(option)} if is_own else {}
        if option.read is values.boolean:
            how = {"action": argparse.BooleanOptionalAction}
        elif option.read in SEVERAL:
            how = {"nargs": "+"}
        elif option.read is values.hub_token:
            how["nargs"] = "?"
        group.add_argument(
            flag,
            *(short for short, long in SHORT.items() if long == flag and is_own),
            default=getattr(Settings, name, None),
            help=option.help.replace("%", "%%") if is_own else argparse.SUPPRESS,
            **how,
        )
    for opposite, name in opposites(ENGINE_OPTIONS).items():
        if not opposite.startswith("no_"):
            hidden: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
            group.add_argument(flag_name(opposite), dest=name, action="store_false", **hidden)


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Also takes underscores for dashes, and JSON by key, as in `--hf-overrides.a.b 1`."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words, objects = list[str](), dict[str, Any]()
        rest = list(reversed(sys.argv[1:] if args is None else args))
        while rest and rest[-1] != "--":
            word = rest.pop()
            flag, equals, text = word.partition("=")
            if not flag.startswith("--") or flag in self._option_string_actions:
                words.append(word)
                continue
            flag, *keys = flag.split(".")
            flag = flag.replace("_", "-")
            if keys and (equals or rest):
                objects[flag] = with_key(objects.get(flag), keys, text if equals else rest.pop())
            else:
                words.append(flag + equals + text)
        words += [f"{flag}={json.dumps(value)}" for flag, value in objects.items()]
        return super().parse_known_args([*words, *reversed(rest)], namespace)
