"""Turns a worker's flags into options, and reports the mistakes that can be found before the worker's slow start."""

import re
from pathlib import Path

from msgspec.structs import replace

from splitfire.errors import SplitfireError
from splitfire.protocol.layout import Layout
from splitfire.protocol.messages import TierOptions, WorkerOptions
from splitfire.sizes import parse_size
from splitfire.sockets import parse_address

_DTYPES = ("auto", "bfloat16", "float16", "float32", "float64")
_KV_DTYPES = ("auto", "fp8", "fp8_e4m3")  # the last is vLLM's other name for the same
_TRANSPORTS = ("auto", "tcp", "mooncake")
_WEIGHTS = ("auto", "dense", "lossless")
_DEFAULT_DISK_BYTES = 20 * 10**9
_DEFAULT_STORE_BYTES = 1 << 30
_MAX_BYTES = 2**62  # larger sizes are cut to this, which fits a 64-bit integer
_RAY_PORT = 6379
_MOONCAKE_PORT = 50051


def worker_options(
    device: str,
    dtype: str,
    context: int | None,
    kv_memory: str | int | None,
    speculate: str = "auto",
    draft: str | None = None,
    step_tokens: int | None = None,
    transport: str = "auto",
    tiers: TierOptions | None = None,
    weights: str = "auto",
    kv_dtype: str = "auto",
    language_model_only: bool = False,
) -> WorkerOptions:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise SplitfireError(f"--device {device!r} is unknown: use auto, cpu, cuda or cuda:N")
    if dtype not in _DTYPES:
        raise SplitfireError(f"--dtype {dtype!r} is unknown: use one of {', '.join(_DTYPES)}")
    if context is not None and not (isinstance(context, int) and 2 <= context < 2**31):
        raise SplitfireError(f"--context {context!r} should be a number of tokens, from 2 up to the model's own")
    if speculate not in ("auto", "off"):
        raise SplitfireError(f"--speculate {speculate!r} is unknown: use auto or off")
    if draft is not None and speculate == "off":
        raise SplitfireError("--draft has no use with --speculate off: leave one of them out")
    if transport not in _TRANSPORTS:
        raise SplitfireError(f"--transport {transport!r} is unknown: use one of {', '.join(_TRANSPORTS)}")
    if weights not in _WEIGHTS:
        raise SplitfireError(f"--weights {weights!r} is unknown: use one of {', '.join(_WEIGHTS)}")
    if kv_dtype.lower() not in _KV_DTYPES:
        raise SplitfireError(f"--kv-dtype {kv_dtype!r} is unknown: use auto or fp8")
    kv_bytes = None if kv_memory is None else _size(kv_memory, "--kv-memory")
    return WorkerOptions(
        device=device,
        dtype=dtype,
        context=context,
        kv_bytes=kv_bytes,
        speculate=speculate == "auto",
        draft=draft,
        step_tokens=step_tokens,
        transport=transport,
        tiers=tiers or TierOptions(),
        weights=weights,
        fp8_kv=kv_dtype.lower() != "auto",
        images=not language_model_only,
    )


def with_ranks(
    options: WorkerOptions,
    tp: int | None,
    pp: int | None,
    ep: int | None,
    dp: int | None = None,
    ray: str | None = None,
) -> WorkerOptions:
    """Add the parallel layout and the Ray address to `options`. With no rank count, the engine chooses the layout."""
    for flag, count in (("--tp", tp), ("--pp", pp), ("--ep", ep), ("--dp", dp)):
        if count is not None and not (isinstance(count, int) and count > 0):
            raise SplitfireError(f"{flag} {count!r} should be a number of ranks, 1 or more")
    layout = Layout(tp or 1, pp or 1, ep or 1, dp or 1)
    layout.check()
    if ray not in (None, "auto"):
        parse_address(ray or "", "--ray", _RAY_PORT)
    if ray and ":" in options.device:
        raise SplitfireError(f"--device {options.device} does not go with --ray, which chooses the GPUs")
    return replace(options, layout=layout if tp or pp or ep or dp else None, ray=ray)


def tier_options(
    host_cache: str | int | None,
    disk_cache: str | None,
    disk_cache_size: str | int | None,
    store: str | None = None,
    store_memory: str | None = None,
    store_ssd: str | None = None,
) -> TierOptions:
    if disk_cache is None and disk_cache_size is not None:
        raise SplitfireError("--disk-cache-size has no use without --disk-cache: give a folder there")
    if store is None and (store_memory is not None or store_ssd is not None):
        raise SplitfireError("--mooncake-memory and --mooncake-ssd have no use without --mooncake-store")
    host_bytes = 0
    if host_cache is not None:
        host_bytes = _size(host_cache, "--host-cache")
    disk_folder = _folder(disk_cache, "--disk-cache")
    disk_bytes = _DEFAULT_DISK_BYTES
    if disk_cache_size is not None:
        disk_bytes = _size(disk_cache_size, "--disk-cache-size")
    store_address = None
    store_bytes = 0
    if store is not None:
        store_address = parse_address(store, "--mooncake-store", _MOONCAKE_PORT)
        store_bytes = _DEFAULT_STORE_BYTES
        if store_memory is not None:
            store_bytes = _size(store_memory, "--mooncake-memory")
    return TierOptions(
        host_bytes=host_bytes,
        disk_folder=disk_folder,
        disk_bytes=disk_bytes,
        store=store_address,
        store_bytes=store_bytes,
        store_ssd_folder=_folder(store_ssd, "--mooncake-ssd"),
    )


def _size(size: str | int, flag: str) -> int:
    return min(parse_size(str(size), flag), _MAX_BYTES)


def _folder(name: str | None, flag: str) -> str | None:
    if name is not None and not name.strip():
        raise SplitfireError(f"{flag} is empty: give a folder")
    return name and str(Path(name).expanduser().absolute())
