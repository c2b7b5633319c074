"""Spares the binding tests from decoding the same lossless weights at every step."""

import pytest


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
