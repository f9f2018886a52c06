"""Makes Triton's interpreter about twice as fast, by leaving out work that changes no result."""

import dataclasses
import functools

from triton.runtime import interpreter


def speed_up():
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
