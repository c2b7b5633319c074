"""Draws runs side by side. It needs only their figures, wherever those came from."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from splitfire.bench.stats import Figures, Spread
from splitfire.bench.table import format_number
from splitfire.errors import SplitfireError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SUFFIXES = ".png", ".svg"
# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000"
_HATCHES = "", "//", ".."
_RANKS = Spread.__struct_fields__


@contextlib.contextmanager
def drawing(path: Path, width: float, height: float) -> Iterator["Figure"]:
    """A figure of that many inches, which is saved once the block has drawn on it."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"svg.fonttype": "none", "text.parse_math": False}):
        yield (figure := Figure(figsize=(width, height), layout="constrained"))
        try:
            figure.savefig(path, dpi=130)
        except OSError as error:
            raise SplitfireError(f"cannot write {path}: {error.strerror}") from None


def draw(runs: Mapping[str, Figures], path: Path, notes: Sequence[str] = ()) -> None:
    every = list(runs.values())
    with drawing(path, 12, 4.5 + 1.1 * len(runs)) as figure:
        top, bottom = figure.subfigures(2, 1, height_ratios=[1 + 0.3 * len(runs), 1.5 + 0.9 * len(runs)]).flat  # type: ignore[union-attr]
        speed, hits = top.subplots(1, 2)
        _bars(speed, "Output tokens a second (more is better)", [""], [[one.output_tokens_per_s] for one in every])
        rates = [[None if one.cache_hit_rate is None else 100 * one.cache_hit_rate] for one in every]
        _bars(hits, "Cache hits, % of prompt tokens", [""], rates, missing="not reported")
        hits.set_xlim(0, 108)
        spreads = {
            "First token": [one.first_token_ms for one in every],
            "Gap between chunks of tokens": [one.gap_ms for one in every],
            "Time per token": [one.per_token_ms for one in every],
        }
        for axes, (title, each) in zip(bottom.subplots(1, 3), spreads.items(), strict=True):
            _bars(axes, f"{title}, ms", _RANKS, [[getattr(one, rank, None) for rank in _RANKS] for one in each])
        labels = [_label(name, one) for name, one in runs.items()]
        figure.legend(speed.containers, labels, loc="outside upper center", ncols=min(len(runs), 3), frameon=False)
        if notes:
            figure.supxlabel("\n".join(notes), fontsize=9, wrap=True)


def _label(name: str, figures: Figures) -> str:
    """A run that did less than its share must not just look fast."""
    counts = {"failed": figures.failed, "unfinished": figures.unfinished, "cut short": figures.cut_short}
    problems = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    return f"{name} ({problems})" if problems else name


def _bars(
    axes: "Axes", title: str, groups: Sequence[str], runs: Sequence[Sequence[float | None]], missing: str = "none"
) -> None:
    height = 0.8 / len(runs)
    for number, values in enumerate(runs):
        places = [group - 0.4 + (number + 0.5) * height for group in range(len(groups))]
        colour, hatch = COLOURS[number % len(COLOURS)], _HATCHES[number // len(COLOURS) % len(_HATCHES)]
        bars = axes.barh(places, [value or 0 for value in values], height, color=colour, hatch=hatch, edgecolor="white")
        axes.bar_label(bars, [missing if one is None else format_number(one) for one in values], padding=3, fontsize=9)
    axes.set_title(title, loc="left", fontsize=11)
    axes.set_yticks(range(len(groups)), groups)
    axes.set_ylim(len(groups) - 0.5, -0.5)
    axes.set_xlim(0, 1.18 * max(value or 0 for values in runs for value in values) or 1)
    axes.tick_params(left=False)
    axes.spines[["top", "right"]].set_visible(False)
