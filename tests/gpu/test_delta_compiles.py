"""The delta rule's kernels compile for a GPU at real sizes, once, and take the memory that the plan gives them.

Each case runs this file as a program, because Triton cannot compile in a process that uses its interpreter.
"""

import json
import subprocess
import sys

import pytest

from support.servers import ENV, ROOT
from support.spread import exhaustive_only

SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}  # the most that one program may use


@pytest.mark.parametrize("case", list(map(exhaustive_only, ["90 bfloat16", "90 float32", "80 bfloat16", "89 float16"])))
@pytest.mark.parametrize("model", ["qwen", "kimi", "bounded"])
def test_the_kernels_compile_once_and_fit(model, case):
    pytest.importorskip("triton")
    env = ENV | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    command = [sys.executable, "-m", "gpu.test_delta_compiles", model, *case.split()]
    report = json.loads(subprocess.check_output(command, env=env, cwd=ROOT / "tests"))
    kernels = report["kernels"]
    assert sorted(kernel["name"] for kernel in kernels) == ["_plan_chunks", *["scan_states"] * 2, *["solve_chunks"] * 2]
    assert all(kernel["shared_bytes"] <= SHARED_MEMORY[int(case[:2])] for kernel in kernels)
    assert all(planned == measured for planned, measured in report["workspaces"])
    if case == "90 bfloat16":
        assert all(kernel["spilled_bytes"] < (128 if model == "qwen" else 256) for kernel in kernels)
        assert all(kernel["wgmma"] for kernel in kernels if kernel["name"] == "scan_states")


def main(model, architecture, dtype):
    """Run steps of many shapes on the meta device, where reading a value raises."""
    import torch

    from splitfire.kernels.batch import BatchShape
    from splitfire.kernels.gpu.kernels import GpuKernels
    from splitfire.kernels.probe_inputs import Workload
    from splitfire.kernels.probes import make_probe
    from splitfire.kernels.specs import DeltaSpec
    from splitfire.kernels.verify import small_workloads

    from support import dry_run

    dry_run.compile_instead_of_launching(int(architecture))
    kernels = GpuKernels(torch.device("meta"), getattr(torch, dtype))
    # The check at start-up has fewer heads than the model, and must still try the very kernels that the model runs.
    group = 3 if model == "qwen" else 1
    bound = -5.0 if model == "bounded" else 0.0
    variant = {} if model == "qwen" else {"channel_decays": True, "sigmoid_gate": True, "decay_bound": bound}
    checked = DeltaSpec(2, 2 * group, 128, 128, 4, **variant)
    for workload in small_workloads(checked):
        make_probe(checked, kernels, workload, timed=True)()
    spec = DeltaSpec(16, 16 * group, 128, 128, 4, **variant)
    workspaces = []
    for rows in (((0, 2),), ((0, 1),) * 16, ((0, 5), (0, 17), (0, 300))):
        workload = Workload(rows)
        probe = make_probe(spec, kernels, workload, timed=True)
        with dry_run.Memory() as memory:
            (out,) = probe()
        shape = BatchShape(workload.tokens, len(rows), max(width for _, width in rows))
        workspaces.append((kernels.delta_rule.workspace_bytes(spec, shape), memory.peak - out.nbytes))
    described = [
        {
            "name": kernel.name,
            "shared_bytes": kernel.metadata.shared,
            "spilled_bytes": dry_run.spilled_bytes(kernel),
            "wgmma": "wgmma" in kernel.asm["ptx"],
        }
        for kernel in dry_run.compiled.values()
    ]
    print(json.dumps({"kernels": described, "workspaces": workspaces}))


if __name__ == "__main__":
    main(*sys.argv[1:])
