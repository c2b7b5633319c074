"""Lets Triton's interpreter skip the type checks that it has already made.

For each operation, Triton's front end checks and promotes the operands' types, and then calls the interpreter's
builder, which computes with numpy. The front end takes most of the time, yet it sees only types and constants, because
the compiler uses it too. So the builder's calls are recorded once for each signature, and replayed after that.
"""

from functools import cache

from triton.language import core
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, interpreter_builder, interpreter_semantic

# These are replayed, as are a tensor's operators. Each gives one tensor, and depends on nothing but its arguments.
_REPLAYED = {
    *("load", "store", "arange", "full", "to", "cast", "trans", "permute", "reshape", "where", "dot"),
    *("minimum", "maximum", "clamp", "abs", "exp", "exp2", "log", "log2", "rsqrt"),
}


def replay_builtins():
    """Change how the interpreter binds Triton's built-in functions to itself at each launch."""

    def patch_builtins(owner, builder, scope):
        for name, member in list(vars(owner).items()):
            if core.is_builtin(member):
                scope.set_attr(owner, name, _interpreted(member))

    interpreter._patch_builtin = patch_builtins


@cache
def _interpreted(builtin):
    recordings = {}

    def run(*arguments, _semantic=None, **options):
        return builtin(*arguments, **options, _semantic=interpreter_semantic)

    def replay(*arguments, _semantic=None, **options):
        if type(interpreter_builder) is _RecordingBuilder:  # another built-in is being recorded, and has called this
            return run(*arguments, **options)
        handles = []
        signature = _signature((*arguments, *options.values()), handles), *options
        if recording := recordings.get(signature):
            return recording.replay(handles)
        # A recording of `x * x` could not tell its operands apart, and a block pointer has another kind of handle.
        if len({id(handle) for handle in handles if isinstance(handle, TensorHandle)}) < len(handles):
            return run(*arguments, **options)
        recording = _Recording(handles)
        result = recording.record(lambda: run(*arguments, **options))
        recordings[signature] = recording
        return result

    return replay if builtin.__name__ in _REPLAYED or builtin.__name__.startswith("__") else run


def _signature(values, handles):
    """Return what the front end can see of the values, and add the handles of the tensors among them to `handles`."""
    signature = []
    for value in values:
        kind = type(value)
        if kind is core.tensor:
            handles.append(value.handle)
            signature.append(value.type.name)
        elif kind is int:
            signature.append(value)
        elif kind in (tuple, list, core.tuple):
            signature.append((kind, _signature(value, handles)))
        elif kind is core.constexpr:
            signature.append((kind, _signature([value.value], handles)))
        elif kind in (float, slice) or isinstance(value, core.dtype):  # 0.0 equals -0.0, and the others have no hash
            signature.append((kind, repr(value)))
        else:
            signature.append((kind, value))
    return tuple(signature)


class _RecordingBuilder(InterpreterBuilder):
    """The builder's class during a recording. It passes the front end's calls to a plain builder, and notes them."""

    plain = InterpreterBuilder()
    recording = None

    def __getattribute__(self, name):
        if not name.startswith("create_"):
            return super().__getattribute__(name)
        method = getattr(_RecordingBuilder.plain, name)

        def call(*arguments):
            result = method(*arguments)
            _RecordingBuilder.recording.note(method, arguments, result)
            return result

        return call


class _Recording:
    """The builder's calls that depend on one operation's operands. The results of other calls are kept as constants.

    Each value that varies has a place in a list: first the operands, and then each call's result.
    """

    def __init__(self, handles):
        self._values = list(handles)
        self._calls = []

    def record(self, operation):
        _RecordingBuilder.recording = self
        interpreter_builder.__class__ = _RecordingBuilder
        try:
            result = operation()
        finally:
            interpreter_builder.__class__ = InterpreterBuilder
        handle = result.handle
        if self._place_of(handle) is None:  # Even a constant needs a handle of its own, because a shift may change it.
            self._calls.append((TensorHandle, [handle.data, handle.dtype], []))
            self._values.append(handle)
        self._result_fields = vars(result) | {"handle": None}
        self._result_place = self._place_of(handle)
        self._values = None  # they may be large
        return result

    def note(self, method, arguments, result):
        constants = list(arguments)
        places = []
        for index, argument in enumerate(arguments):
            if isinstance(argument, TensorHandle) and (place := self._place_of(argument)) is not None:
                constants[index] = None
                places.append((index, place))
        if places:
            self._calls.append((method, constants, places))
            self._values.append(result)

    def replay(self, values):
        for method, constants, places in self._calls:
            arguments = constants.copy()
            for index, place in places:
                arguments[index] = values[place]
            values.append(method(*arguments))
        result = object.__new__(core.tensor)
        result.__dict__ = self._result_fields.copy()
        result.handle = values[self._result_place]
        return result

    def _place_of(self, handle):
        return next((place for place, value in enumerate(self._values) if value is handle), None)
