"""Starts one of this package's modules as a child process."""

import os
import signal
import subprocess
import sys
from typing import Any


def spawn(module: str, *arguments: str, **options: Any) -> subprocess.Popen[bytes]:
    """The child finds the same packages as this process, and none that happen to lie in the working directory."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        process_group=0,  # Ctrl-C is for the parent, which then ends its children
        **options,
    )


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was ended by {signal.Signals(-status).name}" + " (out of memory?)" * (status == -9)
