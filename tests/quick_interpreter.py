"""Takes from Triton's interpreter two costs that change no result."""

from triton.runtime.interpreter import InterpretedFunction, interpreter_builder


def speed_up():
    # It computes each integer operation again in 64 bits, for an assertion that is off.
    object.__setattr__(interpreter_builder.options, "sanitize_overflow", False)
    # It patches its language anew at each call inside a kernel. Once a module and launch will do.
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
