"""Stored formats: which tensors of a checkpoint make up each declared weight, and how."""

from firstlight.formats.assumed import assume
from firstlight.formats.binding import Binding, bind
from firstlight.formats.contents import Contents, match
from firstlight.formats.registry import read_format, read_quantization

__all__ = ["Binding", "Contents", "assume", "bind", "match", "read_format", "read_quantization"]
