"""Reading weights ahead of need changes no result, and no piece has to be read any other way."""

import contextlib
import json
import os
import random
from concurrent.futures import Future

import pytest
import torch
from safetensors.torch import save_file
from torch.multiprocessing.reductions import StorageWeakRef

from splitfire import SplitfireError
from splitfire.bundle.convert import compress
from splitfire.checkpoint.config import read_model_config
from splitfire.checkpoint.files import weight_files
from splitfire.engine.setup.blueprint import Blueprint
from splitfire.kernels.base import Kernels
from splitfire.kernels.streams import Streams
from splitfire.parallel.mesh import Mesh
from splitfire.protocol.layout import Layout
from splitfire.protocol.messages import Start, WorkerOptions
from splitfire.weights import extents, loader, prefetch
from splitfire.weights.inventory import Inventory
from splitfire.weights.pieces import DTYPES, Piece
from splitfire.weights.prefetch import Location, WeightPrefetcher
from splitfire.worker.readahead import read_ahead

from support.configs import FULL_SIZE
from support.engines import make_kernels
from support.folders import quietly
from support.large import write_large

CPU = Streams(torch.device("cpu"))
EXHAUSTIVE = pytest.mark.exhaustive


@pytest.fixture
def small_buffers(monkeypatch):
    monkeypatch.setattr(prefetch, "_BUFFER_BYTES", 1000)
    monkeypatch.setattr(prefetch, "_AHEAD_BYTES", 20_000)
    monkeypatch.setattr(extents, "_SKIPPED_GAP_BYTES", 600)
    monkeypatch.setattr(extents.FileSource, "window_bytes", 900)


def prefetching(pieces, stored):
    return contextlib.closing(WeightPrefetcher(pieces, lambda piece: stored[piece.name].location, CPU))


def assert_same(values, expected):
    assert (values.shape, values.dtype) == (expected.shape, expected.dtype)
    assert torch.equal(values.reshape(-1).contiguous().view(torch.uint8), expected.flatten().clone().view(torch.uint8))


@pytest.mark.parametrize("name", ["kimi-k2.5-int4", "deepseek-fp8", "llama4"])
def test_each_rank_of_each_layout_takes_the_values_that_safetensors_slices(tmp_path, monkeypatch, name):
    folder, _ = write_large(tmp_path, name)
    blueprint = Blueprint(Inventory.read(folder), make_kernels("torch", torch.float32))
    take = WeightPrefetcher.take
    taken = []

    def checked(prefetcher, piece):
        values = take(prefetcher, piece)
        assert_same(values, piece.cut_from(stored[piece.name].values))
        taken.append(StorageWeakRef(values.untyped_storage()))
        return values

    monkeypatch.setattr(loader, "uses_prefetcher", lambda device: True)
    monkeypatch.setattr(prefetch, "_AHEAD_BYTES", 100_000)
    monkeypatch.setattr(WeightPrefetcher, "take", checked)
    with loader.open_tensors(weight_files(folder)) as stored:
        for mesh in (Mesh(), Mesh(0, 2, 1), Mesh(1, 2, 1), Mesh(1, 2, 2), Mesh(3, 4, 2)):
            weights = blueprint.build(mesh).weights
            taken.clear()
            loader.load_weights(weights, weight_files(folder), CPU, quiet=True)
            assert len(taken) == sum(len(weight.pieces) for weight in weights)
            assert all(batch.expired() for batch in taken)  # a weight that kept a view would keep a whole batch


def random_piece(rng, name, shape):
    transposed = len(shape) > 1 and rng.random() < 0.3
    if transposed:
        shape = (*shape[:-2], shape[-1], shape[-2])
    parts = [range(*sorted(rng.sample(range(size + 1), 2))) if rng.random() < 0.6 else range(size) for size in shape]
    return Piece(name, shape, tuple(parts), transposed)


@pytest.mark.parametrize("form", ["safetensors", "bundle", "bin"])
def test_any_slice_of_any_tensor_arrives_from_any_kind_of_file(folder, tmp_path, small_buffers, form):
    rng = random.Random(0)
    shapes = [(), (1,), (7,), (3, 1500), (40, 9), (5, 6, 7), (2, 3, 4, 5), (9, 200), (4, 30, 16)]
    tensors = {}
    for shape in shapes:
        for dtype in (torch.uint8, torch.bfloat16, torch.int32, torch.float64):
            tensors[f"t{len(tensors)}"] = torch.randint(0, 256, shape).to(dtype)
    files = [folder / f"model.{'bin' if form == 'bin' else 'safetensors'}"]
    (torch.save if form == "bin" else save_file)(tensors, files[0])
    if form == "bundle":
        compress(folder, tmp_path / "bundle", quietly)
        files = weight_files(tmp_path / "bundle")
    pieces = [Piece(name, tuple(tensor.shape)) for name, tensor in sorted(tensors.items())]
    pieces += [random_piece(rng, piece.name, piece.shape) for piece in rng.choices(pieces, k=300)]
    with loader.open_tensors(files) as stored, prefetching(pieces, stored) as prefetcher:
        for piece in pieces:
            assert_same(prefetcher.take(piece), piece.cut_from(tensors[piece.name]))
        assert prefetcher.take(pieces[0]) is None


def test_neighbours_share_a_read_and_a_piece_out_of_turn_is_left_to_the_loader(tmp_path, monkeypatch):
    tensors = {f"t{number:03}": torch.randn(4, 4) for number in range(100)}
    save_file(tensors, path := tmp_path / "model.safetensors")
    pieces = [Piece(name, (4, 4)) for name in tensors]
    reads, read = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *given: reads.append(read(*given)) or reads[-1])
    with loader.open_tensors([path]) as stored, prefetching(pieces, stored) as prefetcher:
        assert prefetcher.take(pieces[1]) is None
        assert all(torch.equal(prefetcher.take(piece), tensors[piece.name]) for piece in pieces)
    assert reads == [100 * 64]


def test_a_file_that_shrinks_is_named(tmp_path):
    save_file({"t": torch.zeros(64, 64)}, path := tmp_path / "model.safetensors")
    piece = Piece("t", (64, 64), (range(64), range(8)))
    with loader.open_tensors([path]) as stored, prefetching([piece], stored) as prefetcher:
        os.truncate(path, 1000)
        with pytest.raises(SplitfireError, match=r"model\.safetensors became shorter"):
            prefetcher.take(piece)


@pytest.mark.parametrize("layers", [2, pytest.param(61, marks=EXHAUSTIVE)])
@pytest.mark.parametrize("layout", [Layout(tp=8), Layout(ep=8), Layout(tp=4, pp=2)], ids=str)
def test_no_piece_of_kimi_misses_the_prefetcher(tmp_path, monkeypatch, layout, layers):
    """The shapes are the real ones, on a device that has no memory. A piece that missed would have no values."""
    config = FULL_SIZE["Kimi-K2.5"]
    config = config | {"text_config": config["text_config"] | {"num_hidden_layers": layers}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    kernels = Kernels(torch.device("meta"), torch.bfloat16)
    stage = Blueprint(read_model_config(tmp_path), kernels).stages(layout)[-1]
    pieces = [piece for weight in stage.weights for piece in weight.pieces]
    dtype_names = {dtype: name for name, dtype in DTYPES.items()}
    stored = {}
    for piece in pieces:
        dtype = piece.dtype or torch.bfloat16
        stored[piece.name] = loader.Stored(piece.stored_shape, dtype_names[dtype], None, Location(piece.name, 0, dtype))
    copies = []
    monkeypatch.setattr(loader, "open_tensors", lambda files: contextlib.nullcontext(stored))
    monkeypatch.setattr(loader, "uses_prefetcher", lambda device: True)
    monkeypatch.setattr(WeightPrefetcher, "_copy", lambda _, group, *__: copies.append(group))
    loader.load_weights(stage.weights, [tmp_path], kernels.streams, quiet=True)
    copied_bytes = sum(extent.number * extent.size for group in copies for extent in group)
    assert copied_bytes == pytest.approx(stage.weight_bytes, rel=0.01)
    assert copied_bytes / len(copies) > prefetch._BUFFER_BYTES / 2


def test_reading_ahead_covers_the_weights_and_leaves_errors_to_the_loader(tiny, tmp_path, monkeypatch):
    counts, send = [], os.sendfile
    monkeypatch.setattr(os, "sendfile", lambda *given: counts.append(send(*given)) or counts[-1])
    for folder, is_loading in ((tiny, True), (tiny, False), (tmp_path, True)):
        (started := Future()).set_result(Start(str(folder), 0, [], WorkerOptions()))
        read_ahead(started, lambda is_loading=is_loading: is_loading)
    assert sum(counts) == (tiny / "model.safetensors").stat().st_size


def test_reading_ahead_stops_at_half_of_what_a_container_has_left(tiny, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("30000\n")
    (tmp_path / "memory.current").write_text("10000\n")
    counts, send = [], os.sendfile
    monkeypatch.setattr(os, "sendfile", lambda *given: counts.append(send(*given)) or counts[-1])
    monkeypatch.setattr("splitfire.worker.readahead._CGROUP", tmp_path)
    monkeypatch.setattr("splitfire.worker.readahead._STEP_BYTES", 1000)
    (started := Future()).set_result(Start(str(tiny), 0, [], WorkerOptions()))
    read_ahead(started, lambda: True)
    assert sum(counts) == 10_000
