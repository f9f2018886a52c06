"""Stored formats: which tensors of a checkpoint make up each declared weight."""

from firstlight.formats.binding import Binding, bind, check_format
from firstlight.formats.dense import DenseRows, DenseSource

__all__ = ["Binding", "DenseRows", "DenseSource", "bind", "check_format"]
