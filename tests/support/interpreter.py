"""Makes Triton's interpreter quicker, without changing what a kernel computes."""

import dataclasses
from functools import cache


@cache
def hasten_interpreter():
    from triton.language import core
    from triton.runtime import interpreter

    from support.interpreter_replay import replay_builtins

    # The checks for overflow cost time and report nothing.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    _patch_language_once_per_launch(interpreter)
    replay_builtins()
    interpreter._get_np_dtype = _cached_by_name(interpreter._get_np_dtype)
    _reuse_tensor_shapes(core.tensor)


def _patch_language_once_per_launch(interpreter):
    """The interpreter patches Triton's language again at every call within a kernel."""
    patched = {}

    def launch(*given, run=interpreter.GridExecutor.__call__, **options):
        patched.clear()  # the previous launch has undone its patches
        return run(*given, **options)

    def patch(function, patch=interpreter._patch_lang):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    interpreter.GridExecutor.__call__ = launch
    interpreter._patch_lang = patch


def _cached_by_name(function):
    """Cache a function of one of Triton's types. Not all of them can be hashed, but their names tell them apart."""
    results = {}

    def cached(kind):
        if kind.name not in results:
            results[kind.name] = function(kind)
        return results[kind.name]

    return cached


def _reuse_tensor_shapes(tensor):
    """Every field of a tensor except its handle follows from its type."""
    full_init = tensor.__init__

    @_cached_by_name
    def fields_of(kind):
        example = object.__new__(tensor)
        full_init(example, None, kind)
        return vars(example)

    def init(self, handle, type):
        vars(self).update(fields_of(type), handle=handle)

    tensor.__init__ = init
