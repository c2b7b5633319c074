"""Loads a few stored tensors through a builder, without a model around them."""

from safetensors.torch import save_file

from splitfire.checkpoint.quantizers import read_quantization
from splitfire.layers.builder import Builder
from splitfire.weights import loader
from splitfire.weights.inventory import dtypes_of


def declare(section, stored, folder, kernels):
    """Return a builder for the tensors, and a function that loads what it has declared."""
    path = folder / "model.safetensors"
    save_file(stored, path)
    with loader.open_tensors([path]) as tensors:
        build = Builder(kernels, quantization=read_quantization(section, path), dtypes=dtypes_of(tensors))
    return build, lambda: loader.load_weights(build.weights, [path], kernels.streams, quiet=True)
