"""Writes samples.safetensors: small random matrices that the formats' own libraries have quantized and packed.

Those libraries are too large to be test dependencies. The samples were made with autoawq 0.2.9, gptqmodel 7.7.0 and
nvidia-modelopt 0.49.0. To make them again, install the three and run this file.

A sample's tensors are called SAMPLE/NAME. SAMPLE/values has the weights as the library reads them back, and the file's
metadata has each sample's `quantization_config` and the name of its weight.
"""

import importlib.util
import json
import sys
import types
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts

OUTPUTS = 32
INPUTS = 96
GROUP = 32


def without_models(*packages):
    """Import packages without running their `__init__.py`, which loads every model and needs many more libraries."""
    for name in packages:
        top, *rest = name.split(".")
        folders = sys.modules[top].__path__ if rest else importlib.util.find_spec(top).submodule_search_locations
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(Path(folders[0], *rest))]


def linear():
    layer = torch.nn.Linear(INPUTS, OUTPUTS, bias=False)
    layer.weight.data = torch.randn(OUTPUTS, INPUTS) * (0.2 + torch.rand(OUTPUTS, 1)) / 4
    return layer


def in_module(tensors):
    return {f"proj.{name}": tensor for name, tensor in tensors.items()}


def awq():
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    layer = linear()
    groups = layer.weight.data.unflatten(1, (-1, GROUP))
    scales = ((groups.amax(2) - groups.amin(2)) / 15).half().float()
    zeros = (-groups.amin(2) / scales).round().clamp(0, 15)
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15)
    layer.weight.data = ((codes - zeros[..., None]) * scales[..., None]).flatten(1)
    packed = WQLinear_GEMM.from_linear(layer, 4, GROUP, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    values = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP).T
    section = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True}
    return section, "proj.weight", in_module(packed.state_dict()), values


def gptq(**settings):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.quantization.gptq import GPTQ
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    config = QuantizeConfig(**{"group_size": GROUP, "desc_act": False, "act_group_aware": False} | settings)
    layer = linear()
    layer.weight.data[1].abs_()  # without symmetry this output's zero points are 0, which the first format wraps around
    solver = GPTQ(layer, config)
    solver.quantizer.configure(perchannel=True)
    solver.add_batch(torch.randn(1, 400, INPUTS) * (0.5 + torch.rand(INPUTS)), None)
    layer.weight.data, scales, zeros, groups, *_ = solver.quantize()
    packed = TorchLinear(
        config.bits, config.group_size, config.sym, config.desc_act, INPUTS, OUTPUTS, register_buffers=True
    )
    packed.pack_original(layer, scales, zeros, groups)
    stored_scales = packed.scales
    packed.scales = stored_scales.float()
    values = super(TorchLinear, packed).dequantize_weight().T
    packed.scales = stored_scales
    if config.format == "gptq":
        convert_gptq_v2_to_v1_format_module(packed, config)
    section = {key: value for key, value in config.to_dict().items() if key != "meta"}
    return section, "proj.weight", in_module(packed.state_dict()), values


def modelopt(recipe, algorithm, *, experts=False):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.export.unified_export_hf import _export_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    if experts:
        shape = {"hidden_size": INPUTS, "intermediate_size": OUTPUTS // 2, "num_local_experts": 2}
        layer = Llama4TextExperts(transformers.Llama4TextConfig(**shape))
        for parameter in layer.parameters():
            torch.nn.init.normal_(parameter, std=0.2)
    else:
        layer = linear()
    model = torch.nn.ModuleDict({"proj": layer})
    mtq.quantize(model, getattr(mtq, recipe), lambda model: model.proj(torch.randn(4, INPUTS)))
    weight, scale = ("gate_up_proj", "gate_up_proj_weight_scale") if experts else ("weight", "weight_scale")
    _export_quantized_weight(layer, torch.float32, weight)
    tensors = {name: tensor for name, tensor in layer.state_dict().items() if name.startswith(weight)}
    tensors = {name: tensor for name, tensor in tensors.items() if "quantizer" not in name}
    codes, scales = tensors[weight], tensors[scale]
    if algorithm == "NVFP4":
        if experts:
            codes, scales = codes.mT.contiguous(), scales.mT.contiguous()
        packed = NVFP4QTensor(torch.Size([*codes.shape[:-1], INPUTS]), torch.float32, codes)
        values = packed.dequantize(scale=scales, double_scale=tensors[f"{scale}_2"], block_sizes={-1: 16})
    elif algorithm == "FP8":
        values = from_quantized_weight(codes.mT if experts else codes, scales, "fp8", torch.float32)
    else:
        values = codes.float() * scales[:, None]
    section = convert_hf_quant_config_format({"quantization": {"quant_algo": algorithm}})
    return section, f"proj.{weight}", in_module(tensors), values


def main():
    without_models("awq", "awq.modules.linear", "gptqmodel", "gptqmodel.models")
    sys.modules["gptqmodel"].DEBUG_ON = False
    torch.manual_seed(0)
    samples = {
        "awq": awq(),
        "gptq": gptq(bits=4, sym=True),
        "gptq with zero points": gptq(bits=4, sym=False),
        "gptq_v2 with zero points": gptq(bits=4, sym=False, format="gptq_v2"),
        "gptq of 8 bits by channel": gptq(bits=8, sym=False, group_size=-1),
        "gptq in activation order": gptq(bits=4, sym=False, desc_act=True),
        "gptq of 8 bits in activation order": gptq(bits=8, sym=True, desc_act=True),
        "modelopt fp8": modelopt("FP8_DEFAULT_CFG", "FP8"),
        "modelopt fp8 by channel": modelopt("FP8_PER_CHANNEL_PER_TOKEN_CFG", "FP8_PER_CHANNEL_PER_TOKEN"),
        "modelopt nvfp4": modelopt("NVFP4_DEFAULT_CFG", "NVFP4"),
        "modelopt fp8 of llama 4": modelopt("FP8_DEFAULT_CFG", "FP8", experts=True),
        "modelopt nvfp4 of llama 4": modelopt("NVFP4_DEFAULT_CFG", "NVFP4", experts=True),
    }
    tensors = {}
    metadata = {}
    for sample, (section, weight, stored, values) in samples.items():
        stored["values"] = values
        tensors |= {f"{sample}/{name}": tensor.detach().contiguous().clone() for name, tensor in stored.items()}
        metadata[sample] = json.dumps({"quantization_config": section, "weight": weight})
    save_file(tensors, Path(__file__).with_name("samples.safetensors"), metadata)


if __name__ == "__main__":
    main()
