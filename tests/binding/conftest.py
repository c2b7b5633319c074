"""Keeps the time and memory of the binding tests small."""

import gc
import itertools

import pytest

_TESTS_BETWEEN_CLEANUPS = 30
_finished = itertools.count(1)


@pytest.fixture(autouse=True)
def free_finished_engines(exhaustive):
    """The full suite makes thousands of engines. Each is in reference cycles, which a rank's start-up freezes."""
    yield
    if exhaustive and next(_finished) % _TESTS_BETWEEN_CLEANUPS == 0:
        from support.ranks import end_shared_processes

        end_shared_processes()
        gc.unfreeze()
        gc.collect()
        gc.freeze()


@pytest.fixture(autouse=True)
def decode_each_matrix_once(monkeypatch):
    """Cache the reference's decoder by the bytes of all its inputs, so that a damaged matrix is still decoded anew."""
    import torch

    from splitfire.kernels.reference.matmul import decompress

    decoded = {}

    def cached(matrix, rows):
        if not rows.is_cpu:
            return decompress(matrix, rows)
        inputs = rows, matrix.words, matrix.bases, matrix.starts, matrix.places, matrix.values.view(torch.int16)
        key = matrix.inputs, *(tensor.numpy().tobytes() for tensor in inputs)
        if key not in decoded:
            decoded[key] = decompress(matrix, rows)
        return decoded[key].clone()

    monkeypatch.setattr("splitfire.kernels.reference.matmul.decompress", cached)
