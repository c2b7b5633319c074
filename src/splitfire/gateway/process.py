"""Starts and ends a worker process on this machine."""

import socket
import subprocess

from splitfire.spawn import describe_exit, spawn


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
        return describe_exit(self._process.returncode)
