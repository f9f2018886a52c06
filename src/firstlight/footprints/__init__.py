"""The memory that each backend takes, as plain arithmetic."""

from firstlight.footprints.base import LOAD_WINDOW_BYTES, Footprint
from firstlight.footprints.cpu import CpuFootprint
from firstlight.footprints.reference import ReferenceFootprint

__all__ = ["LOAD_WINDOW_BYTES", "CpuFootprint", "Footprint", "ReferenceFootprint"]
