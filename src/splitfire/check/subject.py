"""The device and the models that one process checks, and what its checks share."""

import gc
import platform
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from msgspec.structs import replace

from splitfire.check.models import LLAMA_8B, SMALL_HYBRID, SMALL_MOE, narrowed
from splitfire.check.partner import Partner
from splitfire.check.report import Figures
from splitfire.check.rig import Rig
from splitfire.check.timer import Timer
from splitfire.checkpoint.config import ModelConfig
from splitfire.engine.setup.machine import usable_threads
from splitfire.kernels.base import Kernels
from splitfire.kernels.choose import choose_device, choose_kernels
from splitfire.kernels.cpu.kernels import CpuKernels

_LEAST_CONTEXT = 2048  # the made-up requests need this much, and random weights have no limit of their own


@dataclass(frozen=True)
class Sizes:
    """How large the made-up work is."""

    context: int  # the longest context
    typical_context: int
    prompt: int  # tokens in one step
    streams: int
    copy_bytes: int
    flush_bytes: int  # far more than the device's caches hold


GPU_SIZES = Sizes(131072, typical_context=1024, prompt=4096, streams=64, copy_bytes=256 << 20, flush_bytes=1 << 30)
CPU_SIZES = Sizes(1024, typical_context=96, prompt=96, streams=4, copy_bytes=4 << 20, flush_bytes=64 << 20)


class Subject:
    """The device and models under test. The first of `configs` is the main model; others add operations it lacks."""

    def __init__(self, device: torch.device, configs: list[ModelConfig], sizes: Sizes) -> None:
        self.device = device
        self.configs = configs
        self.sizes = sizes
        self.on_gpu = device.type == "cuda"
        self.threads = usable_threads()
        self.needs_new_process = False  # a check sets this if it leaves the process unusable
        self.kept: list[object] = []  # objects that must not be freed before the process ends

    @classmethod
    def open(cls, device_name: str, config: ModelConfig | None) -> Self:
        device = choose_device(device_name)
        configs = [
            replace(one, max_position_embeddings=max(one.max_position_embeddings, _LEAST_CONTEXT))
            for one in ([config] if config else [LLAMA_8B, SMALL_MOE, SMALL_HYBRID])
        ]
        if device.type == "cpu":
            return cls(device, list(map(narrowed, configs)), CPU_SIZES)
        torch.cuda.set_device(device)
        return cls(device, configs, GPU_SIZES)

    def new_kernels(self) -> Kernels:
        kernels = choose_kernels(self.device, torch.bfloat16, self.configs[0], self.threads)
        # Limit torch's threads as a worker does, because idle ones spin on cores that the kernels need.
        torch.set_num_threads(1 if self.on_gpu or isinstance(kernels, CpuKernels) else self.threads)
        return kernels

    @cached_property
    def kernels(self) -> Kernels:
        """The kernels that the checks of single operations share. Each such check selects its own backend."""
        return self.new_kernels()

    @cached_property
    def fp8_kernels(self) -> Kernels:
        """The same as `kernels`, with `--kv-dtype fp8`."""
        return choose_kernels(self.device, torch.bfloat16, self.configs[0], self.threads, fp8_kv=True)

    @cached_property
    def timer(self) -> Timer:
        return Timer(self.device, self.sizes.flush_bytes)

    @cached_property
    def partner(self) -> Partner:
        return Partner()

    @cached_property
    def rig(self) -> Rig:
        """The engine that the checks share. On a GPU it takes all of the memory, as a worker's engine does."""
        build = Rig.full_size if self.on_gpu else Rig.small
        return build(self.new_kernels(), self.configs[0])

    def describe(self) -> Figures:
        about: Figures = {"device": str(self.device), "kernels": self.kernels.name}
        if self.on_gpu:
            card = torch.cuda.get_device_properties(self.device)
            about["card"] = card.name
            about["gpus"] = torch.cuda.device_count()
            about["memory_bytes"] = card.total_memory
            about["free_bytes"] = torch.cuda.mem_get_info(self.device)[0]
            about["cuda"] = str(torch.version.cuda)
            about["triton"] = _triton_version()
        return about | {"torch": str(torch.__version__), "python": platform.python_version()}

    def tidy_up(self) -> bool:
        """Free what the last check left, and return whether this process can run another."""
        if self.needs_new_process:
            return False
        if self.on_gpu:
            try:
                torch.cuda.synchronize(self.device)  # after a fault in a kernel, every later call raises
                if "rig" not in vars(self):  # an engine keeps a segment in the cache for its steps
                    gc.collect()
                    torch.cuda.empty_cache()
            except RuntimeError:
                return False
        return True


def _triton_version() -> str:
    from splitfire.kernels.gpu.kernels import TRITON_VERSION

    return TRITON_VERSION
