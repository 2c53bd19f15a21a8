"""Triton's interpreter patches its language anew at each call inside a kernel, which takes most
of its time. Once for each module in a launch has the same effect."""

from triton.runtime.interpreter import InterpretedFunction


def patch_once_a_launch():
    patched, run, call = set(), InterpretedFunction.run, InterpretedFunction.__call__

    def launch(kernel, *arguments, **options):
        patched.clear()
        return run(kernel, *arguments, **options)

    def inner_call(function, *arguments, **options):
        if function.fn.__module__ in patched:
            return function.rewrite()(*arguments, **options)
        patched.add(function.fn.__module__)
        return call(function, *arguments, **options)

    InterpretedFunction.run, InterpretedFunction.__call__ = launch, inner_call
