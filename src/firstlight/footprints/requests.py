"""The memory that a server's requests may hold, and its parts."""

from __future__ import annotations

from typing import NamedTuple

from firstlight.settings.constraints import MATCHER_BYTES, MATCHER_TOKEN_BYTES, grammar_bytes

_MIB = 2**20
# A socket's objects, and the most that an unfinished header can take.
_CONNECTION_BYTES = 24 * 2**10
# What each logprob takes in a `FlatLogprobs`, and as an object in its dict.
FLAT_BYTES, OBJECT_BYTES = 18, 160


class RequestSizes(NamedTuple):
    connections: int  # a count
    workspace: int  # for a moment each: parsing, tokenizing, decoding, compiling
    images: int  # scaled, until their request ends
    held: int  # bodies, files, prompts and outputs

    @classmethod
    def of(cls, total: int, has_images: bool) -> RequestSizes:
        eighth = total // 8
        images = 2 * eighth * has_images
        return cls(eighth // _CONNECTION_BYTES, 3 * eighth, images, 4 * eighth - images)


def least_request_bytes(has_images: bool) -> int:
    """Where memory is short: enough for a prompt of 32,000 tokens, or a photo of 20 megapixels."""
    return (384 if has_images else 64) * _MIB


def usual_request_bytes(has_images: bool, on_gpus: bool) -> int:
    """A GPU serves far more at once, and its host's memory is not otherwise used."""
    return (4096 if on_gpus else 1536 if has_images else 1024) * _MIB


def grammar_reserve(vocab_size: int, sequences: int) -> int:
    """With a matcher for each sequence, as after a few hundred tokens under hundreds of tools."""
    return grammar_bytes(vocab_size) + sequences * (MATCHER_BYTES + 256 * MATCHER_TOKEN_BYTES)
