"""Implements `splitfire plan`, which compares the ways to divide a model among GPUs."""

import json
import re
from typing import TYPE_CHECKING, Annotated, Any

import typer
from msgspec.structs import asdict, replace

from splitfire.cli import flags
from splitfire.errors import SplitfireError
from splitfire.gateway.options import worker_options
from splitfire.protocol.layout import MAX_RANKS
from splitfire.sizes import format_size, parse_size

if TYPE_CHECKING:
    from splitfire.engine.setup.layouts import LayoutOption

_CARD_MIB = {"A100": 81920, "H100": 81559, "H200": 143771, "H800": 81559, "B200": 183359, "L40S": 46068}
_MACHINE_GPUS = 8  # the recommendation assumes this many GPUs in each machine
_COLUMNS = ["", "Layout", "Weights", "Overhead", "KV", "KV tokens", "Imbalance", "Layers in each stage"]
_UNQUANTIZED = "The weights are taken to be unquantized: neither the config nor an hf_quant_config.json says otherwise."
_RIGHT_ALIGNED = {"Weights", "Overhead", "KV", "KV tokens", "Imbalance"}


def plan(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub name, a folder, or just a config.json.")],
    gpus: Annotated[
        str, typer.Option(metavar="NxCARD", help=f"Such as 8xH100 or 2x48GB. Cards: {' '.join(_CARD_MIB)}.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    context: flags.Context = None,
    dtype: flags.Dtype = "auto",
    kv_dtype: flags.KvDtype = "auto",
    draft: flags.Draft = None,
    step_tokens: flags.StepTokens = None,
    weights: flags.Weights = "auto",
    language_model_only: flags.LanguageModelOnly = False,
) -> None:
    """Compare the ways to divide a model among GPUs. It needs only the config: no weights, and no GPU."""
    gpu_count, gpu_bytes = _read_gpus(gpus)
    options = worker_options(
        device="cuda",
        dtype=dtype,
        context=context,
        kv_memory=None,
        speculate="auto",
        draft=draft,
        step_tokens=step_tokens,
        weights=weights,
        kv_dtype=kv_dtype,
        language_model_only=language_model_only,
    )

    from splitfire.checkpoint.hub import locate_config, locate_draft
    from splitfire.engine.setup.layouts import compare_layouts, inventory_to_plan, recommend

    inventory = inventory_to_plan(locate_config(model))
    if draft:
        options = replace(options, draft=str(locate_draft(draft, inventory.config)))
    compared = compare_layouts(inventory, options, gpu_count, gpu_bytes)
    best = recommend(compared, _MACHINE_GPUS)
    if as_json:
        summary = _describe(best) if best else {"fits": False, "kv_bytes": 0, "kv_tokens": 0}
        summary |= {"gpus": gpu_count, "gpu_bytes": gpu_bytes, "layouts": list(map(_describe, compared))}
        print(json.dumps(summary, indent=2))
    else:
        title = f"{model} on {gpu_count} x {format_size(gpu_bytes)}, computed; sizes are for all GPUs"
        if inventory.dtypes is None and not inventory.config.quantization:
            title += f"\n{_UNQUANTIZED}"
        _print_report(compared, best, title)
    if not best:
        raise SplitfireError(f"no layout fits {gpus}")


def _read_gpus(text: str) -> tuple[int, int]:
    """Return the number of GPUs and each GPU's memory in bytes, from text such as 8xH100 or 2x48GB."""
    match = re.fullmatch(r"\s*(?:(\d{1,6})\s*[xX*\u00d7]\s*)?(\S+)\s*", text)
    count = int(match[1] or 1) if match else 0
    if not match or not 1 <= count <= MAX_RANKS:
        raise SplitfireError(f"--gpus {text!r} should be a count of up to {MAX_RANKS} and a card, such as 8xH100")
    card = match[2]
    if mebibytes := _CARD_MIB.get(card.upper()):
        return count, mebibytes << 20
    if not re.fullmatch(r"[\d.]+[gt]i?b", card.lower()):
        raise SplitfireError(
            f"--gpus: the card {card!r} is unknown: use {', '.join(_CARD_MIB)} or a size, as in 2x48GB"
        )
    return count, parse_size(card, "--gpus")


def _describe(option: "LayoutOption") -> dict[str, Any]:
    """Return a layout's entry in the JSON output."""
    weights_bytes, overhead_bytes, kv_bytes = option.totals()
    entry = asdict(option.layout) | {
        "flags": option.flags,
        "fits": bool(option.plan),
        "kv_bytes": kv_bytes,
        "kv_tokens": option.tokens,
    }
    if not option.plan:
        return entry | {"problem": option.problem}
    return entry | {
        "weights": "lossless" if option.lossless else "dense",
        "weights_bytes": weights_bytes,
        "host_bytes": option.host_bytes,
        "overhead_bytes": overhead_bytes,
        "context": option.plan.capacity.context,
        "stage_layers": option.layers,
        "stage_imbalance": round(option.imbalance, 4),
    }


def _print_report(compared: list["LayoutOption"], best: "LayoutOption | None", title: str) -> None:
    """Print a table of the layouts that fit, the reason why each other layout does not, and the recommendation."""
    print(title, end="\n\n")
    if best:
        _print_table([_row(option, is_best=option is best) for option in compared if option.plan])
    for option in compared:
        if not option.plan:
            print(f"   {option.layout}: {option.problem}")
    if best:
        print(f"\nRecommended: {best.flags}")
    if best and best.host_bytes:
        print(
            f"Its n-gram tables also take {format_size(best.host_bytes)} of host memory, and each replica has its own."
        )


def _row(option: "LayoutOption", *, is_best: bool) -> list[str]:
    """Return a layout's cell for each of `_COLUMNS`."""
    return [
        "*" if is_best else "",
        option.flags,
        *map(format_size, option.totals()),
        f"{option.tokens:,}",
        f"{option.imbalance:.0%}",
        " ".join(map(str, option.layers)),
    ]


def _print_table(rows: list[list[str]]) -> None:
    rows = [_COLUMNS, *rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [
            cell.rjust(width) if column in _RIGHT_ALIGNED else cell.ljust(width)
            for column, cell, width in zip(_COLUMNS, row, widths, strict=True)
        ]
        print("  ".join(cells).rstrip())
