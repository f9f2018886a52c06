"""Stored formats: which tensors of a checkpoint make up each declared weight, and how."""

from firstlight.formats.binding import Binding, bind
from firstlight.formats.registry import read_format, read_quantization

__all__ = ["Binding", "bind", "read_format", "read_quantization"]
