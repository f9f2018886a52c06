"""Who holds each of the cache's blocks and state slots, and which prefixes they remember."""

from firstlight.cache.manager import CacheManager, Hit
from firstlight.cache.sequence import Sequence

__all__ = ["CacheManager", "Hit", "Sequence"]
