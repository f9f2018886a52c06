"""Warnings about requests that are served all the same."""

from __future__ import annotations

import logging
from functools import lru_cache

logger = logging.getLogger("firstlight")


@lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    """Pass a user's text through `show` first, which escapes and shortens it."""
    logger.warning(message)
