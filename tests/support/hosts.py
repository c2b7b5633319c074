"""Test hosts: network namespaces of our own, which reach nothing but each other."""

import os
import socket
import subprocess
import sys

import pytest

from support.servers import ENV, ROOT, wait_for

# Whatever is started inside ends with the run.
_ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
_WITH_LOOPBACK = ["sh", "-c", 'ip link set lo up && "$@"', "sh"]


def is_isolated():
    return [name for _, name in socket.if_nameindex() if not name.startswith(("sit", "tunl", "ip6"))] == ["lo"]


def run_isolated(module, *arguments, timeout_s=500):
    """Runs a Python module in a namespace that has only loopback, and fails if that does."""
    try:
        subprocess.run([*_ISOLATED, *_WITH_LOOPBACK, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        if os.environ.get("CI"):
            raise
        pytest.skip("needs network namespaces, with `unshare` and `ip`")
    env = {name: value for name, value in ENV.items() if not name.lower().endswith("_proxy")}
    command = [*_ISOLATED, *_WITH_LOOPBACK, sys.executable, "-m", module, *map(str, arguments)]
    result = subprocess.run(command, env=env, cwd=ROOT / "tests", capture_output=True, text=True, timeout=timeout_s)
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr[-20_000:]
    return result.stdout


def ip(command, prefix=()):
    subprocess.run([*prefix, "ip", *command.split()], check=True)


class Switch:
    """Makes this namespace the first host of a network."""

    address = "10.77.0.1"

    def __init__(self):
        self._count = 1
        ip("link add name switch type bridge")
        ip(f"address add {self.address}/24 dev switch")
        ip("link set switch up")

    def add_host(self):
        self._count += 1
        return Host(self._count)


class Host:
    def __init__(self, number):
        self.address, self._cable = f"10.77.0.{number}", f"cable{number}"
        holder = subprocess.Popen(["unshare", "--net", "sleep", "600"])
        wait_for(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != os.readlink("/proc/self/ns/net"))  # noqa: PTH115
        self.prefix = ["nsenter", "--target", str(holder.pid), "--net"]
        ip(f"link add name {self._cable} type veth peer name eth0 netns {holder.pid}")
        ip(f"link set {self._cable} master switch up")
        for command in (f"address add {self.address}/24 dev eth0", "link set eth0 up", "link set lo up"):
            ip(command, self.prefix)

    def connect(self, connected):
        """Off the switch its link stays up, so packets vanish without a word."""
        ip(f"link set {self._cable} {'master switch' if connected else 'nomaster'}")

    def reach(self, other, reaches):
        ip(f"route {'delete' if reaches else 'add'} blackhole {other.address}", self.prefix)
