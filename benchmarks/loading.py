"""Times one rank's loading of its weights, against a plain threaded read of as many bytes through pinned buffers.

MODEL is a model's folder, or a config.json for which random weights are written to a temporary folder. Without a GPU,
the device is torch's meta device, so only the host's work is timed. The two methods take turns, and the best run of
each counts.

Usage: python benchmarks/loading.py MODEL [--tp N] [--ep N] [--pp N] [--runs N] [--cold]
"""

import argparse
import json
import math
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from splitfire.checkpoint.config import read_model_config
from splitfire.checkpoint.files import weight_files
from splitfire.engine.setup.blueprint import Blueprint
from splitfire.kernels.base import Kernels
from splitfire.kernels.choose import choose_kernels
from splitfire.kernels.streams import Streams
from splitfire.protocol.layout import Layout
from splitfire.weights import loader
from splitfire.weights.inventory import Inventory
from splitfire.weights.pieces import DTYPES

THREADS = 8
BUFFER_BYTES = 16 << 20


class Times(NamedTuple):
    wall_s: float
    thread_s: float  # the CPU time of the calling thread
    process_s: float  # the CPU time of all threads


def write_random(config: Path, folder: Path, kernels: Kernels) -> None:
    """Write a checkpoint of noise, with its tensors in the order of their names."""
    shutil.copy(config, folder / "config.json")
    weights = Blueprint(read_model_config(folder), kernels).whole.weights
    pieces = {piece.name: piece for weight in weights for piece in weight.pieces}
    dtype_names = {dtype: name for name, dtype in DTYPES.items()}
    header = {}
    end = 0
    for name, piece in sorted(pieces.items()):
        dtype = piece.dtype or torch.bfloat16
        offsets = [end, end + math.prod(piece.shape) * dtype.itemsize]
        header[name] = {"dtype": dtype_names[dtype], "shape": piece.stored_shape, "data_offsets": offsets}
        end = offsets[1]
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    noise = os.urandom(BUFFER_BYTES)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for start in range(0, end, BUFFER_BYTES):
            file.write(noise[: end - start])


def read_plainly(files: list[Path], size: int, streams: Streams) -> None:
    """Bring the first `size` bytes of the files to the device."""
    memory = torch.empty(size, dtype=torch.uint8, device=streams.device)
    buffers = threading.local()

    def copy(path: Path, offset: int, target: torch.Tensor) -> None:
        if not hasattr(buffers, "pinned"):
            buffers.pinned = streams.host_buffer((BUFFER_BYTES,), torch.uint8)
        buffer = buffers.pinned[: len(target)]
        with path.open("rb", buffering=0) as file:
            os.preadv(file.fileno(), [buffer.numpy().data], offset)
        with streams.copy_stream():
            target.copy_(buffer, non_blocking=True)

    copies = []
    with ThreadPoolExecutor(THREADS) as threads:
        for path in files:
            file_bytes = path.stat().st_size
            for number, target in enumerate(memory[:file_bytes].split(BUFFER_BYTES)):
                copies.append(threads.submit(copy, path, number * BUFFER_BYTES, target))
            memory = memory[file_bytes:]
    for future in copies:
        future.result()


def measure(work: Callable[[], None], files: list[Path], streams: Streams, *, cold: bool) -> Times:
    if cold:
        os.sync()
        for path in files:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = Times(time.perf_counter(), time.thread_time(), time.process_time())
    work()
    if event := streams.record_event():
        event.synchronize()
    return Times(
        time.perf_counter() - before.wall_s,
        time.thread_time() - before.thread_s,
        time.process_time() - before.process_s,
    )


def compare(folder: Path, layout: Layout, kernels: Kernels, runs: int, *, cold: bool) -> None:
    blueprint = Blueprint(Inventory.read(folder), kernels)
    files = weight_files(folder)
    streams = kernels.streams
    pieces = [piece for weight in blueprint.stages(layout)[-1].weights for piece in weight.pieces]
    size = sum(math.prod(piece.local_shape) * (piece.dtype or torch.bfloat16).itemsize for piece in pieces)

    def load() -> None:
        with mock.patch.object(loader, "uses_prefetcher", lambda _: True):
            loader.load_weights(models.pop().weights, files, streams, quiet=True)

    plain = []
    loads = []
    for _ in range(runs):
        models = Blueprint(blueprint.source, kernels).stages(layout)[-1:]
        plain.append(measure(lambda: read_plainly(files, size, streams), files, streams, cold=cold))
        loads.append(measure(load, files, streams, cold=cold))
    print(f"{layout}, {kernels.device}: {len(pieces):,} pieces, {size / 1e9:.2f} GB")
    for name, times in (("plain read", min(plain)), ("loading", min(loads))):
        print(f"{name}: {size / times.wall_s / 1e9:.2f} GB/s, {times.process_s:.2f} s of CPU time")
    print(f"loading reaches {min(plain).wall_s / min(loads).wall_s:.0%} of the plain read's rate")
    piece_us = 1e6 * min(times.thread_s for times in loads) / len(pieces)
    print(f"the loading thread takes {piece_us:.0f} µs of CPU time for each piece")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    for flag in ("--tp", "--ep", "--pp"):
        parser.add_argument(flag, type=int, default=1)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--cold", action="store_true", help="drop the files from the page cache before each run")
    options = parser.parse_args()
    layout = Layout(tp=options.tp, ep=options.ep, pp=options.pp)
    with tempfile.TemporaryDirectory(dir=".") as temporary:
        folder = options.model
        kernels = Kernels(torch.device("meta"), torch.bfloat16)
        if folder.is_file():
            folder = Path(temporary)
            write_random(options.model, folder, kernels)
        if torch.cuda.is_available():
            kernels = choose_kernels(torch.device("cuda", 0), torch.bfloat16, read_model_config(folder), threads=1)
        compare(folder, layout, kernels, options.runs, cold=options.cold)


if __name__ == "__main__":
    main()
