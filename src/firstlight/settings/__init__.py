"""What the user asked for."""

from firstlight.settings.options import INERT_OPTIONS, OPTIONS, Settings, flag_name
from firstlight.settings.sampling import SamplingParams

__all__ = ["INERT_OPTIONS", "OPTIONS", "SamplingParams", "Settings", "flag_name"]
