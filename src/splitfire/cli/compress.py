"""`splitfire compress` and `splitfire decompress`."""

import contextlib
import signal
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument

from splitfire.checkpoint.manifest import MANIFEST, File
from splitfire.cli import flags
from splitfire.sizes import format_size

Out = Annotated[Path, Argument(metavar="OUT", help="A new or empty folder.")]


def compress(model: flags.Model, out: Out) -> None:
    """Write a model as a smaller bundle, which `serve` takes directly. Nothing is lost."""
    from splitfire.bundle import convert
    from splitfire.checkpoint.hub import locate

    files = convert.compress(locate(model), out := out.expanduser().absolute(), partial(_progress, "Compressing"))
    _report(files, (out / MANIFEST).stat().st_size)


def decompress(bundle: Annotated[str, Argument(metavar="BUNDLE", help="A folder, or a hub name.")], out: Out) -> None:
    """Restore every file that a bundle was made from, byte for byte."""
    from splitfire.bundle import convert
    from splitfire.checkpoint.hub import locate_bundle

    files = convert.decompress(locate_bundle(bundle), out.expanduser().absolute(), partial(_progress, "Restoring"))
    print(f"Restored {len(files)} files, {format_size(sum(file.size for file in files))}, to {out}")


@contextlib.contextmanager
def _progress(job: str, total: int) -> Iterator[Callable[[int], None]]:
    """A signal stops the job between two chunks. At any other moment it could strand a coding thread on a lock."""
    from splitfire.progress import byte_progress

    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.append(number))

    def advance(size: int) -> None:
        if signals:
            raise KeyboardInterrupt
        show(size)

    with byte_progress(job, total) as show:
        yield advance


def _report(files: list[File], manifest_bytes: int) -> None:
    before: Counter[str] = Counter()
    after = Counter({"Other": manifest_bytes})
    for file in files:
        parts = [(_kind(one.name, one.dtype), one.size, one.coded_size) for one in file.segments or ()]
        for kind, size, coded in parts or [("Other", file.size, file.size)]:
            before[kind] += size
            after[kind] += coded
    print(f"{'':8}{'Original':>12}{'Bundle':>12}{'Saved':>8}")
    rows = [(kind, size, after[kind]) for kind, size in before.most_common() if size]
    for kind, size, coded in [*rows, ("Total", before.total(), after.total())]:
        print(f"{kind:8}{format_size(size):>12}{format_size(coded):>12}{1 - coded / size:>8.1%}")


def _kind(name: str, dtype: str) -> str:
    if name.endswith("weight_packed"):
        return "INT4"
    return "FP8" if dtype.startswith("F8") else dtype if dtype in ("BF16", "F16", "F32") else "Other"
