"""Lets `humming-kernels` run its Python on a CPU, as if that were an H200.

Its configuration, heuristics and layouts of scales are the real ones. Only its CUDA kernels are replaced. Codes keep
their order, and the matmul undoes the library's layouts and reads its arguments as the library's launcher does.
"""

import contextlib
import json
from types import SimpleNamespace

import pytest
import torch

from splitfire.kernels.quantized import QuantizedMatrix
from splitfire.kernels.reference.matmul import decode

H200 = SimpleNamespace(
    index=0,
    name="NVIDIA H200",
    is_ppu=False,
    sm_count=132,
    sm_major=9,
    sm_minor=0,
    sm_version=90,
    max_threads_per_block=1024,
    max_threads_per_sm=2048,
    max_registers_per_sm=65536,
    l2_cache_size=50 << 20,
    l2_cache_size_mb=50,
    max_smem_size=227 << 10,
    memory_bandwidth_gbps=4800,
    tensorcore_tops={"float16": 989, "bfloat16": 989, "float8e4m3": 1979, "int8": 1979},
)


def pretend_h200(monkeypatch):
    pytest.importorskip("humming")
    from humming import device, ops, tune

    monkeypatch.setattr(device, "_get_device_info_extension", lambda: SimpleNamespace(_DeviceInfo=lambda _: H200))
    monkeypatch.setattr(tune, "get_device_index", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(ops, "repack_weight", _repack)
    monkeypatch.setattr(ops, "unpack_weight", lambda words, bits, dtype: _unpack(words, bits))


def _repack(inputs, activation_bits, weight_bits, **_):
    runs = inputs.shape[-1] * 32 // weight_bits // (256 // activation_bits)
    return inputs.clone().view(len(inputs), runs, -1)


def _unpack(words, bits):
    values = words.view(torch.uint8)
    return values if bits == 8 else torch.stack([values & 15, values >> 4], dim=-1).flatten(-2)


def _undo(transform, stored, shape):
    """Return the tensor of that shape which the transform would turn into `stored`."""
    places = transform(torch.arange(shape[0] * shape[1]).view(shape)).flatten()
    bits = stored.flatten().view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[stored.itemsize])
    return bits[places.argsort()].view(stored.dtype).view(shape)


def launch_kernel(spec, configs, *, inputs, input_scale, outputs, top_k, valid_shape_m, **given):
    """Stand in for the library's launcher. `configs` has the three strings that the kernels would be compiled from."""
    from humming.config import LayerConfig

    layer = LayerConfig(**json.loads(configs[0]))
    (tuning,) = (tuning for least, most, tuning in json.loads(configs[2]) if least < valid_shape_m <= most)
    assert tuning["use_stream_k"] is False
    tensors = {name: tensor for name, tensor in given.items() if tensor is not None}
    assert all(tensor.is_contiguous() for tensor in tensors.values())
    assert ("bias" in tensors) == layer.has_bias and outputs.shape == (len(inputs) * top_k, layer.shape_n)
    x = inputs.float()
    if layer.has_input_scale:
        assert inputs.dtype == torch.float8_e4m3fn and input_scale.is_contiguous()
        x = x * input_scale.repeat_interleave(layer.input_scale_group_size, dim=1)
    if json.loads(configs[1])["gemm_type"] == "dense":
        return outputs.copy_(_multiply(spec, layer, x, tensors))
    block_rows = tuning["block_shape"][0]
    blocks = tensors.pop("sorted_ids")[: int(tensors.pop("num_tokens_padded"))].view(-1, block_rows)
    block_experts = tensors.pop("expert_ids")[: len(blocks)]
    assert all(len(tensor) == layer.num_experts for tensor in tensors.values())
    for expert in block_experts.unique().tolist():
        choices = blocks[block_experts == expert].flatten().long()
        choices = choices[choices < len(outputs)]
        one = {name: tensor[expert] for name, tensor in tensors.items()}
        outputs[choices] = _multiply(spec, layer, x[choices // top_k], one).to(outputs.dtype)
    return outputs


def _multiply(spec, layer, x, tensors):
    from humming.transform import transform_humming_bias, transform_humming_weight_scale

    def by_output(stored):
        return _undo(lambda places: transform_humming_bias(places[0]), stored, (1, spec.outputs))[0]

    words = tensors["weight"]
    if layer.use_flat_weight:
        words = words.view(-1, spec.outputs, 4).transpose(0, 1)
    else:
        assert len(words) == spec.inputs // (256 // layer.a_dtype.num_bits)
    shape = tensors["weight_scale"].shape[::-1]
    assert shape == (spec.outputs // spec.coding.block[0], spec.inputs // layer.weight_scale_group_size)
    blockwise = layer.is_block_weight_scale
    scales = _undo(
        lambda at: transform_humming_weight_scale(at, is_blockwise=blockwise), tensors["weight_scale"], shape
    )
    zero_points = factors = None
    if layer.has_zero_point:
        zero_points = _undo(transform_humming_weight_scale, _unpack(tensors["zero_point"], spec.coding.bits), shape)
    if layer.is_channel_weight_scale_2:
        assert tensors["weight_scale_2"].dtype == torch.bfloat16
        factors = by_output(tensors["weight_scale_2"])[:, None]
    if scales.dtype == torch.float8_e8m0fnu:
        scales = scales.view(torch.uint8)
    matrix = QuantizedMatrix(spec.coding, spec.outputs, words.reshape(spec.outputs, -1), scales, zero_points, factors)
    return x @ decode(matrix, torch.float32).T + (by_output(tensors["bias"]) if layer.has_bias else 0)
