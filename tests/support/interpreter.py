"""Changes to Triton's interpreter that should change no result."""

import dataclasses
import functools
import random

from triton.runtime import interpreter


def shuffle_blocks(monkeypatch):
    """A GPU runs a launch's blocks in any order, so none may read what another writes."""
    builder, enter = interpreter.interpreter_builder, interpreter.interpreter_builder.set_grid_idx
    order = functools.cache(lambda size: random.Random(size).sample(range(size), size))

    def enter_another(*index):
        enter(*(order(size)[own] for own, size in zip(index, builder.grid_dim, strict=True)))

    monkeypatch.setattr(builder, "set_grid_idx", enter_another)


def speed_up():
    """About twice, by leaving out work."""
    # It computes a test for overflow after each integer operation, and drops it unless debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # Each call of a device function patches the whole language again. Once a launch is enough.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    @functools.wraps(launch)
    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
