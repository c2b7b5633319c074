"""Picks the device, the dtype and the fastest kernels that can run a model there."""

import importlib.util
import logging
import os
import re
import shutil
import sysconfig
from pathlib import Path

import torch

from splitfire.checkpoint.config import ModelConfig
from splitfire.errors import SplitfireError
from splitfire.kernels.base import Kernels
from splitfire.kernels.cpu.kernels import CpuKernels
from splitfire.kernels.cpu.library import usable_builds
from splitfire.kernels.gpu.tuned import load_tiles

log = logging.getLogger(__name__)


def choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise SplitfireError(f"--device {name}: torch {torch.__version__} finds no CUDA GPU; try --device cpu")
    index = int(re.sub(r"\D", "", name) or 0)
    if index >= torch.cuda.device_count():
        raise SplitfireError(f"--device {name}: the last GPU is cuda:{torch.cuda.device_count() - 1}")
    if torch.cuda.get_device_capability(index) < (8, 0):
        raise SplitfireError("the GPU is older than Ampere, which the kernels need: try --device cpu")
    return torch.device("cuda", index)


def choose_dtype(name: str, config: ModelConfig, device: torch.device) -> torch.dtype:
    """Return the dtype of the weights. "auto" is the checkpoint's, except that a GPU runs wider dtypes in BF16."""
    if name == "auto":
        kept = ("bfloat16", "float16") if device.type == "cuda" else ("bfloat16", "float16", "float32", "float64")
        name = config.dtype if config.dtype and config.dtype in kept else "bfloat16"
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def choose_kernels(
    device: torch.device, dtype: torch.dtype, config: ModelConfig, threads: int, *, fp8_kv: bool = False
) -> Kernels:
    group = config.num_attention_heads // config.kv_heads
    if device.type == "cuda" and dtype != torch.float64:
        if not importlib.util.find_spec("triton"):
            raise SplitfireError("the GPU kernels need Triton: pip install triton")
        compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
        if not compiler or not Path(sysconfig.get_path("include"), "Python.h").exists():
            raise SplitfireError("Triton needs a C compiler and Python's headers to run: install gcc and python3-dev")
        from splitfire.kernels.gpu.kernels import TRITON_VERSION, GpuKernels

        kernels = GpuKernels(device, dtype, fp8_kv=fp8_kv)
        kernels.use_tuned(load_tiles(torch.cuda.get_device_name(device), TRITON_VERSION))
        return kernels
    if device.type == "cpu" and CpuKernels.supports(dtype, config.head_size, group):
        builds = usable_builds()
        if builds:
            return CpuKernels(dtype, builds[-1], threads, fp8_kv=fp8_kv)
        log.warning("The CPU kernels were not built, so this will be slow: install a C compiler, then splitfire again")
    return Kernels(device, dtype, fp8_kv=fp8_kv)
