"""A model's tokenizer.json, with the special tokens that its other files name."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from firstlight.checkpoint import read_json, read_text
from firstlight.checkpoint.config import damaged
from firstlight.errors import bad_field, refusal, show


def _byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies write a printable byte as itself, and number the rest from U+0100."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    rest = sorted(set(range(256)) - set(printable))
    return {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(rest)}


_BYTE_ALPHABET = _byte_alphabet()


def read_special_tokens(folder: Path) -> dict[str, str]:
    """bos_token and its kin, each stored as a string or as an object with a `content`."""
    named = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        for key, value in read_json(folder / name, optional=True).values.items():
            token = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(token, str):
                named[key] = token
    return named


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        import tokenizers

        path = folder / "tokenizer.json"
        if not path.exists():
            raise refusal(
                "missing-file",
                f"{folder} has no tokenizer that Firstlight reads",
                found="only tokenizer.model" if (folder / "tokenizer.model").exists() else "none",
                expected="tokenizer.json",
                fix="Copy it from the base model, or save the tokenizer again with transformers.",
            )
        text = read_text(path)
        try:
            self._inner = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises the bare class
            raise damaged(path, str(error)[:200], "a tokenizer") from None
        # Training runs leave these in the file. A prompt is never cut or padded.
        self._inner.no_truncation()
        self._inner.no_padding()
        self.config = read_json(folder / "tokenizer_config.json", optional=True)
        self.special_tokens = read_special_tokens(folder)

    @cached_property
    def size(self) -> int:
        """One more than the highest id."""
        plain = int(self._inner.get_vocab_size(with_added_tokens=False))
        return max(plain, max(self._added_ids, default=-1) + 1)

    @property
    def eos_token_id(self) -> int | None:
        token = self.special_tokens.get("eos_token")
        return None if token is None else self.token_id(token)

    def token_id(self, token: str) -> int | None:
        found: int | None = self._inner.token_to_id(token)
        return found

    def token_name(self, token_id: int) -> str:
        """As the vocabulary spells it."""
        return str(self._inner.id_to_token(token_id) or "")

    def as_json(self) -> str:
        return str(self._inner.to_str())

    @cached_property
    def special_ids(self) -> frozenset[int]:
        added = self._inner.get_added_tokens_decoder()
        return frozenset(token_id for token_id, token in added.items() if token.special)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            found = f"the lone surrogate {show(text[error.start])}"
            fix = "Remove it from the text."
            raise bad_field("prompt", found=found, expected="Unicode text", fix=fix) from None
        # Only the batch call lets go of the GIL, which a running engine needs between steps.
        batch = self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(batch[0].ids)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return str(self._inner.decode(list(token_ids), skip_special_tokens=skip_special_tokens))

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds in the middle of a text. It may be only part of a character."""
        token = self.token_name(token_id)
        if token_id in self._added_ids:
            return token.encode()
        if self._is_byte_level and all(letter in _BYTE_ALPHABET for letter in token):
            return bytes(_BYTE_ALPHABET[letter] for letter in token)
        if re.fullmatch(r"<0x[0-9A-Fa-f]{2}>", token):
            return bytes.fromhex(token[3:5])
        # Decoders drop the space before a text's first word, so look at a second copy.
        return self.decode([token_id] * 2)[len(self.decode([token_id])) :].encode()

    def token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="replace")

    @cached_property
    def _added_ids(self) -> frozenset[int]:
        return frozenset(self._inner.get_added_tokens_decoder())

    @cached_property
    def _is_byte_level(self) -> bool:
        decoder = self._inner.decoder
        return decoder is not None and decoder.decode(["a\u0120b"]) == "a b"
