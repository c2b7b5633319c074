"""Loads transformers' processors without torchvision, whose wheels do not work beside a CPU build of torch.

The processors of Llama 4 and Kimi K2.5 run their own code, but resize with Pillow, as their publishers' do.
`record_pixels.py` records what they make with torchvision.
"""

import importlib
import json
import sys
from functools import cache
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import image_processing_backends

# For each `model_type`, where its processor and its image processor are, within `transformers.models`.
_CLASSES = {
    "gemma4": (
        "gemma4.processing_gemma4.Gemma4Processor",
        "gemma4.image_processing_pil_gemma4.Gemma4ImageProcessorPil",
    ),
    "kimi_k25": (
        "kimi_k25.processing_kimi_k25.Kimi_K25Processor",
        "kimi_k25.image_processing_kimi_k25.Kimi_K25ImageProcessor",
    ),
    "llama4": ("llama4.processing_llama4.Llama4Processor", "llama4.image_processing_llama4.Llama4ImageProcessor"),
    "qwen3_5": (
        "qwen3_vl.processing_qwen3_vl.Qwen3VLProcessor",
        "qwen2_vl.image_processing_pil_qwen2_vl.Qwen2VLImageProcessorPil",
    ),
}
_CLASSES["qwen3_5_moe"] = _CLASSES["qwen3_5"]


def _resize(_, images, size, resample, **options):
    pictures = [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in images]
    resized = np.stack([picture.resize((size.width, size.height), resample) for picture in pictures])
    return torch.from_numpy(resized).permute(0, 3, 1, 2)


def _pad(images, padding, fill, padding_mode="constant"):
    left, top, right, bottom = padding
    assert not np.any(fill)
    return torch.nn.functional.pad(images, (left, right, top, bottom), padding_mode)


def _normalize(images, mean, std, inplace):
    mean, std = (torch.as_tensor(values, dtype=images.dtype).view(-1, 1, 1) for values in (mean, std))
    return (images - mean) / std


def _imported(path):
    module, name = path.rsplit(".", 1)
    return getattr(importlib.import_module(f"transformers.models.{module}"), name)


@cache
def image_processor_class(model_type):
    path = _CLASSES[model_type][1]
    if model_type == "gemma4":  # the tiny model has fewer tokens than any that Google allows
        sys.modules[_imported(path).__module__]._SUPPORTED_SOFT_TOKENS += (20,)
    if path.endswith("Pil") or transformers.is_torchvision_available():
        return _imported(path)
    functional = SimpleNamespace(pad=_pad, normalize=_normalize, InterpolationMode=None)
    image_processing_backends.tvF = functional
    image_processing_backends.TorchvisionBackend.resize = _resize
    sys.modules["torchvision.transforms.v2"] = SimpleNamespace(functional=functional)
    try:
        return _imported(path)
    finally:
        del sys.modules["torchvision.transforms.v2"]


def make_processor(model_type, image_processor, tokenizer, **settings):
    """A processor without its parts for video and sound."""
    processor_class = _imported(_CLASSES[model_type][0])
    absent = dict.fromkeys(set(processor_class.get_attributes()) - {"image_processor", "tokenizer"})
    with mock.patch.object(processor_class, "check_argument_for_proper_class"):
        return processor_class(image_processor=image_processor, tokenizer=tokenizer, **absent, **settings)


def save_processor(processor, folder):
    with mock.patch.object(type(processor), "get_attributes", lambda *_: ["image_processor", "tokenizer"]):
        processor.save_pretrained(folder)


def load_processor(folder):
    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    if model_type not in _CLASSES:
        return transformers.AutoProcessor.from_pretrained(folder)
    settings = json.loads((folder / "processor_config.json").read_text())
    return make_processor(
        model_type,
        image_processor_class(model_type).from_pretrained(folder),
        transformers.PreTrainedTokenizerFast.from_pretrained(folder),
        chat_template=(folder / "chat_template.jinja").read_text(),
        **{key: settings[key] for key in ["patch_size"] if key in settings},
    )
