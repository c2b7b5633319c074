"""The kernels for windows, sinks, caps, large heads, MLA, FP8 KV, partial rope and each activation compile for GPUs."""

import json
import subprocess
import sys

import pytest

from support.servers import ENV, ROOT
from support.spread import exhaustive_only

SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}  # the most that one program may use
SOME_PROBES = (
    "every option",
    "Qwen3.5's rope",
    "gelu",
    "clamped",
    "attention residuals",
    "decoding, FP8 KV",
    "rope, FP8 KV",
    "sparse decoding",
)
ALL_PROBES = ()


@pytest.mark.parametrize(
    ("architecture", "probes"),
    [(90, SOME_PROBES), *(exhaustive_only(architecture, ALL_PROBES) for architecture in SHARED_MEMORY)],
)
def test_the_kernels_compile_and_fit(architecture, probes):
    pytest.importorskip("triton")
    env = ENV | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    arguments = str(architecture), str(SHARED_MEMORY[architecture]), *probes
    command = [sys.executable, "-m", "support.compile_probes", *arguments]
    kernels = json.loads(subprocess.check_output(command, env=env, cwd=ROOT / "tests"))
    assert {"_attend", "_score_keys", "_attend_selected", "_plan_items", "_rope_and_cache", "_silu_mul"} <= {
        kernel["name"] for kernel in kernels
    }
    for kernel in kernels:
        attends = kernel["name"].startswith("_attend")
        assert kernel["shared_bytes"] <= SHARED_MEMORY[architecture], kernel
        assert not attends or "cp.async" in kernel["instructions"], kernel
        if architecture == 90:
            assert not attends or ("wgmma" if kernel["rows"] >= 64 else "mma.sync") in kernel["instructions"], kernel
            # Such a tile's sums take half of a thread's registers or more, so it spills some of the rest.
            is_large = attends and kernel["rows"] * kernel["width"] >= 128 * 128
            assert kernel["spilled_bytes"] < (1024 if is_large else 32), kernel
