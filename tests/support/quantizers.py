"""Quantizes tiny checkpoints in each tool's format.

A packer takes a weight, and returns its module's tensors and the values that they stand for. compressed-tensors and
transformers do their own packing. The other tools are imitated here, and tests/data/packings has their real output.
"""

import json
import zlib
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from support.large import projections

FP8_INPUTS = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}


class Packer(NamedTuple):
    pack: Callable  # it is given the weight, and a seed that is equal for weights with the same inputs
    section: dict  # of config.json

    def __call__(self, tensors, stored, only=""):
        """Quantize the projections in `stored`, and put their values in `tensors`, as `published` expects."""
        for name in projections(stored, only):
            if stored[name].dtype == torch.float32:
                self.quantize(name, tensors, stored)
        return self.section

    def quantize(self, name, tensors, stored):
        module = name.removesuffix(".weight")
        parent, _, last = module.rpartition(".")
        seed = zlib.crc32(f"{parent} {last in ('o_proj', 'down_proj', 'out_proj', 'q_b_proj', 'kv_b_proj')}".encode())
        packed, values = self.pack(stored.pop(name), seed)
        stored |= {f"{module}.{key}": tensor.detach().contiguous() for key, tensor in packed.items()}
        tensors[name] = values.float().contiguous()


def compressed(stored_format, inputs=None, **weights):
    arguments = QuantizationArgs(**weights)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments, input_activations=inputs, format=stored_format)
    compressor = BaseCompressor.get_value_from_registry(stored_format)

    def pack(weight, seed):
        rows, columns = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
        block = weight.shape if arguments.strategy == "tensor" else (rows, columns)
        highest, lowest = (
            torch.nn.functional.max_pool2d(one[None], block, ceil_mode=True)[0] for one in (weight, -weight)
        )
        state = {"weight": weight}
        if arguments.strategy == "tensor":
            highest, lowest = highest[0], lowest[0]
        if arguments.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        found = calculate_qparams(-lowest, highest, arguments, state.get("weight_global_scale"))
        state["weight_scale"], state["weight_zero_point"] = found
        packed = compressor.compress(state, scheme)
        if arguments.strategy != "tensor_group":
            return packed, compressor.decompress(packed, scheme)["weight"]
        # `decompress` would round NVFP4 to BF16.
        codes = unpack_fp4_from_uint8(packed["weight_packed"], *weight.shape).float()
        scales = packed["weight_scale"].float()
        return packed, dequantize(codes, scales, args=arguments, global_scale=packed["weight_global_scale"])

    groups = {"group_0": scheme.model_dump(mode="json")}
    return Packer(pack, {"quant_method": "compressed-tensors", "format": stored_format, "config_groups": groups})


def in_activation_order(packer):
    """Scatter the groups of compressed-tensors' packed INT4, as its releases that had `actorder: group` did."""
    section = json.loads(json.dumps(packer.section))
    weights = section["config_groups"]["group_0"]["weights"]
    weights["actorder"] = "group"

    def pack(weight, seed):
        order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(seed))
        packed, values = packer.pack(weight[:, order], seed)
        places = order.argsort()
        codes = (packed["weight_packed"][..., None] >> torch.arange(0, 32, 4) & 15).flatten(1)
        packed["weight_packed"] = words_of(codes[:, places], 4)
        return packed | {"weight_g_idx": (places // weights["group_size"]).int()}, values[:, places]

    return Packer(pack, section)


def in_groups(**packers):
    """Give the modules whose names contain each keyword that packer of compressed-tensors. `rest` takes the others."""

    def quantize(tensors, stored):
        groups = {}
        for word, packer in packers.items():
            group = packer(tensors, stored, "" if word == "rest" else word)["config_groups"]["group_0"]
            groups = {word: group | {"targets": ["Linear" if word == "rest" else f"re:.*{word}.*"]}} | groups
        return {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}

    return quantize


def transformers_fp8(scale_dtype=None, **settings):
    config = transformers.FineGrainedFP8Config(**settings)
    quantizer = Fp8Quantize(type("Quantizer", (), {"quantization_config": config}))

    def pack(weight, seed):
        codes, scales = quantizer.convert({"proj.weight": weight}).values()
        scales = scales.to(scale_dtype or scales.dtype)
        block = config.weight_block_size or weight.shape
        values = codes.float() * torch.kron(scales.float(), torch.ones(block))
        return {"weight": codes, "weight_scale_inv": scales if config.weight_block_size else scales.squeeze()}, values

    return Packer(pack, json.loads(config.to_json_string(use_diff=False)))


def words_of(codes, bits):
    return pack_to_int32((codes - 2 ** (bits - 1)).to(torch.int8), bits)


def _integers(weight, bits, groups, *, symmetric):
    """Return codes, scales and zero points, with the inputs first. The scales are float16, as the tools store them."""
    count = int(groups.max()) + 1
    scales = (weight.abs().amax(1) * (1 + torch.rand(count, len(weight)) / 2) / 2 ** (bits - 1)).half()
    zeros = 2 ** (bits - 1) + torch.randint(-2, 3, scales.shape) * (not symmetric)
    codes = ((weight.T / scales[groups]).round() + zeros[groups]).clamp(0, 2**bits - 1)
    return codes, scales, zeros, ((codes - zeros[groups]) * scales[groups]).T


def awq(group=32, **more):
    def pack(weight, seed):
        codes, scales, zeros, values = _integers(weight, 4, torch.arange(weight.shape[1]) // group, symmetric=False)
        qweight, qzeros = (words_of(one.unflatten(1, (-1, 4, 2)).mT.flatten(1), 4) for one in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales}, values

    return Packer(pack, {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"} | more)


def gptq(bits=4, group=32, *, sym=True, desc_act=False, **more):
    def pack(weight, seed):
        inputs = weight.shape[1]
        places = torch.randperm(inputs, generator=torch.Generator().manual_seed(seed)) if desc_act else range(inputs)
        groups = torch.as_tensor(places) // (group if group > 0 else inputs)
        codes, scales, zeros, values = _integers(weight, bits, groups, symmetric=sym)
        packed = {"qweight": words_of(codes.T, bits).T, "qzeros": words_of(zeros - 1, bits), "scales": scales}
        return packed | {"g_idx": groups.int()}, values

    section = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym, "desc_act": desc_act}
    return Packer(pack, section | more)


def modelopt(algorithm):
    """NVIDIA's tool has the codes and scales of compressed-tensors under other names, and inverts NVFP4's factor."""

    def pack(weight, seed):
        packed, values = (NVFP4 if algorithm == "NVFP4" else FP8_TENSOR).pack(weight, seed)
        if algorithm == "NVFP4":
            packed["weight"] = packed.pop("weight_packed")
            packed["weight_scale_2"] = 1 / packed.pop("weight_global_scale").squeeze()
        else:
            packed["weight_scale"] = packed["weight_scale"].squeeze()
        return packed | {"input_scale": torch.tensor(0.03)}, values

    return Packer(pack, {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head", "*.mlp.gate"]})


def fused_experts(packer, *, separate=False):
    """Also quantize experts that are fused and have their inputs first, as those of Llama 4 and gpt-oss are.

    They stay as they are, as NVIDIA's tool leaves them. With `separate`, each gets its own modules, as other tools do.
    """

    def quantize(tensors, stored):
        for name in [name for name in stored if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            weights = stored.pop(name).mT.contiguous()
            values = (_store_separate if separate else _store_fused)(packer, name, weights, stored)
            tensors[name] = values.reshape(weights.shape).mT.contiguous()
        return packer(tensors, stored)

    return quantize


def _store_fused(packer, name, weights, stored):
    packed, values = packer.pack(weights.flatten(0, 1), 0)
    for key, tensor in packed.items():
        by_expert = tensor.unflatten(0, (len(weights), -1)).mT.contiguous() if tensor.dim() == 2 else tensor
        stored[name if key == "weight" else f"{name}_{key}"] = by_expert
    return values


def _store_separate(packer, name, weights, stored):
    experts, _, last = name.rpartition(".")
    modules = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
    values = {}
    for number, expert in enumerate(weights):
        for module, weight in zip(modules, expert.chunk(len(modules)), strict=True):
            stored[f"{experts}.{number}.{module}.weight"] = weight
            packer.quantize(f"{experts}.{number}.{module}.weight", values, stored)
    return torch.cat(list(values.values()))


FP8_TENSOR = compressed("float-quantized", num_bits=8, type="float", strategy="tensor")
FP8_CHANNEL = compressed("float-quantized", FP8_INPUTS, num_bits=8, type="float", strategy="channel")
FP8_BLOCK = compressed("float-quantized", num_bits=8, type="float", strategy="block", block_structure=[16, 32])
INT4_ZERO_POINTS = compressed("pack-quantized", num_bits=4, strategy="group", group_size=16, symmetric=False)
NVFP4 = compressed(
    "nvfp4-pack-quantized",
    num_bits=4,
    type="float",
    strategy="tensor_group",
    group_size=16,
    scale_dtype=torch.float8_e4m3fn,
    zp_dtype=torch.float8_e4m3fn,
)
MXFP4 = compressed(
    "mxfp4-pack-quantized",
    num_bits=4,
    type="float",
    strategy="group",
    group_size=32,
    scale_dtype=torch.uint8,
    zp_dtype=torch.uint8,
)
