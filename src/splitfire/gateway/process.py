"""Starts and ends a worker process on this machine."""

import re
import signal
import socket
import subprocess

from splitfire.errors import SplitfireError
from splitfire.protocol.messages import WorkerOptions
from splitfire.sizes import parse_size
from splitfire.spawn import spawn

_DTYPES = ("auto", "bfloat16", "float16", "float32", "float64")
_TRANSPORTS = ("auto", "tcp")


def worker_options(
    device: str,
    dtype: str,
    context: int | None,
    kv_memory: str | int | None,
    speculate: str = "auto",
    draft: str | None = None,
    step_tokens: int | None = None,
    transport: str = "auto",
) -> WorkerOptions:
    """Check what can be checked before paying for a worker's start."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise SplitfireError(f"--device {device!r} is unknown: use auto, cpu, cuda or cuda:N")
    if dtype not in _DTYPES:
        raise SplitfireError(f"--dtype {dtype!r} is unknown: use one of {', '.join(_DTYPES)}")
    if context is not None and not (isinstance(context, int) and 2 <= context < 2**31):
        raise SplitfireError(f"--context {context!r} should be a number of tokens, from 2 up to the model's own")
    if speculate not in ("auto", "off"):
        raise SplitfireError(f"--speculate {speculate!r} is unknown: use auto or off")
    if draft is not None and speculate == "off":
        raise SplitfireError("--draft has no use with --speculate off: leave one of them out")
    if transport not in _TRANSPORTS:
        raise SplitfireError(f"--transport {transport!r} is unknown: use one of {', '.join(_TRANSPORTS)}")
    kv_bytes = None if kv_memory is None else min(parse_size(str(kv_memory), "--kv-memory"), 2**62)
    return WorkerOptions(device, dtype, context, kv_bytes, speculate == "auto", draft, step_tokens, transport)


class WorkerProcess:
    """It talks over a private socket pair, and exits by itself if this process dies."""

    def __init__(self) -> None:
        self.socket, theirs = socket.socketpair()
        with theirs:
            descriptor = theirs.fileno()
            self._process = spawn("splitfire.engine", str(descriptor), stdin=subprocess.DEVNULL, pass_fds=[descriptor])
        self.pid = self._process.pid

    def stop(self) -> None:
        self._process.kill()  # it has nothing to save
        self._process.wait()

    def describe_exit(self) -> str:
        """Call once its socket has closed."""
        self.stop()
        status = self._process.returncode
        if status >= 0:
            return f"exited with status {status}"
        return f"was ended by {signal.Signals(-status).name}" + " (out of memory?)" * (status == -9)
