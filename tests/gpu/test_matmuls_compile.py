"""The Triton matmul compiles to what its speed depends on: tensor cores, loads that run ahead, and no spills."""

import json
import subprocess
import sys

import pytest

from support.codings import CODINGS
from support.servers import ENV, ROOT
from support.spread import exhaustive_only

SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}
EVERY_CODING = ("plain", *CODINGS)
UNUSUAL = ("int4 in eights", "fp8 sharded", "fp8 weights only")  # these only have to work


@pytest.mark.parametrize(
    ("architecture", "names"),
    [(90, ("fp8 blocks",)), *(exhaustive_only(architecture, EVERY_CODING) for architecture in SHARED_BYTES)],
)
def test_every_tile_compiles_well(architecture, names):
    pytest.importorskip("triton")
    env = ENV | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    command = [
        sys.executable,
        "-m",
        "support.compile_matmuls",
        str(architecture),
        str(SHARED_BYTES[architecture]),
        *names,
    ]
    report = json.loads(subprocess.check_output(command, env=env, cwd=ROOT / "tests"))
    for name in names:
        assert [kernel["rows"] for kernel in report[name]] == [16, 64, 128]
        rounds_inputs = architecture >= 89 and name != "plain" and CODINGS[name].fp8_inputs
        for kernel in report[name]:
            assert kernel["shared_bytes"] <= SHARED_BYTES[architecture], (name, kernel)
            (matmul,) = kernel["matmuls"]
            assert ("e4m3.e4m3" if rounds_inputs else "bf16.bf16") in matmul, (name, kernel)
            if architecture == 90 and name not in UNUSUAL:
                assert matmul.startswith("wgmma") and not kernel["spilled_bytes"], (name, kernel)
                assert not kernel["waits_for_a_load"] and not kernel["decodes_through_shared_memory"], (name, kernel)
