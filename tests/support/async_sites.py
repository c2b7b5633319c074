"""Finds the calls in the source that wait for a device, mark its work, or take a host buffer for it."""

import ast
import re
from dataclasses import dataclass

from support.async_clocks import SOURCE

_WAITS = {"synchronize", "wait_stream", "wait_event", "wait_for_all", "copy_stream"}
_MARKS = {"record_event", "fence"}
_BUFFERS = {"host_buffer", "staging", "download", "pin_memory"}
_ANY = re.compile("|".join([*_WAITS, *_MARKS, *_BUFFERS, r"wait_for\(", r"\bfinish\(", r"\.wait\(\)"]))
# Elsewhere these names are those of asyncio, processes and the hub.
_DEVICE_PACKAGES = {"engine", "kernels", "kv", "layers", "models", "parallel", "towers", "weights", "worker"}


@dataclass(frozen=True)
class Site:
    name: str  # such as "KvTransfers._read: wait_for", which all such calls in that function share
    path: str
    lines: range


def find_sites():
    sites = []
    for path in sorted(SOURCE.rglob("*.py")):
        if not _ANY.search(text := path.read_text()):  # parsing every file would take a second
            continue
        is_near_device = path.relative_to(SOURCE).parts[0] in _DEVICE_PACKAGES
        for scope, call in _calls(ast.parse(text), []):
            callee = getattr(call.func, "attr", None) or getattr(call.func, "id", None)
            if any(keyword.arg == "pin_memory" for keyword in call.keywords):
                callee = "pin_memory"
            is_wait = callee in ("wait_for", "finish") if isinstance(call.func, ast.Name) else _is_bare_wait(call)
            if callee in _WAITS | {"pin_memory"} or (is_near_device and (is_wait or callee in _MARKS | _BUFFERS)):
                lines = range(call.lineno, call.end_lineno + 1)
                sites.append(Site(f"{'.'.join(scope[:2])}: {callee}", str(path), lines))
    return sites


def _is_bare_wait(call):
    """A wait that has a timeout is for a thread or a socket."""
    return getattr(call.func, "attr", None) == "wait" and not call.args and not call.keywords


def _calls(node, scope):
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Call):
            yield scope, child
        is_scope = isinstance(child, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
        yield from _calls(child, [*scope, child.name] if is_scope else scope)
