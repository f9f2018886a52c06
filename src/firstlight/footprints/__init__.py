"""The memory that each backend takes, as plain arithmetic."""

from firstlight.footprints.base import Footprint
from firstlight.footprints.cpu import CpuFootprint
from firstlight.footprints.cuda import CudaFootprint
from firstlight.footprints.reference import ReferenceFootprint

__all__ = ["CpuFootprint", "CudaFootprint", "Footprint", "ReferenceFootprint"]
