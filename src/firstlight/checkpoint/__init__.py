"""Finds a model's files and reads their headers. It knows no model."""

from firstlight.checkpoint.config import Config, read_json, read_text
from firstlight.checkpoint.source import locate
from firstlight.checkpoint.tensors import StoredTensor, read_headers

__all__ = ["Config", "StoredTensor", "locate", "read_headers", "read_json", "read_text"]
