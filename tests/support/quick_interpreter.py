"""Takes from Triton's interpreter two costs that change no result."""

from types import SimpleNamespace

from triton.runtime import interpreter


def speed_up():
    # It computes each integer operation again in 64 bits, for an assertion that is off.
    object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)
    # It patches its language for each launch and each call in one. Nothing here needs that undone.
    patch, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patch(function)
            patched.add(function.__module__)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once
