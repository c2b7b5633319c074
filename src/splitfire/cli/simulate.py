"""`splitfire simulate`."""

import itertools
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Argument, Option

from splitfire.cli import flags
from splitfire.cli.bench import check_outputs, check_speed_up, refuse
from splitfire.errors import SplitfireError
from splitfire.sockets import base_url

if TYPE_CHECKING:
    from splitfire.bench.simulate.profile import Profile
    from splitfire.bench.simulate.setup import Setup

T = TypeVar("T")

_WORKERS = "8"
_MOST_FLEETS = 256
_MOST_PAGES = 1 << 26  # in a whole fleet: each takes about 70 bytes even while it is empty


def _list(about: str) -> Any:
    return Option(metavar="LIST", help=about)


def simulate(
    trace: Annotated[Path | None, Argument(metavar="TRACE", help="A Mooncake trace's file.")] = None,
    profile: Annotated[
        Path | None, Option(metavar="FILE", help="A worker's times. Default: computed for Llama 3.1 8B on an H200.")
    ] = None,
    fit: Annotated[
        str | None, Option(metavar="ADDRESS", help="Time the one-worker server there, and save that as --profile.")
    ] = None,
    api_key: flags.ApiKey = None,
    workers: Annotated[
        str | None, _list("Such as 8, 2+6 (prefill+decode) or auto. Default: 8; auto for a goal.")
    ] = None,
    routing: Annotated[str | None, _list("splitfire (the default), affinity or round-robin.")] = None,
    kv_tokens: Annotated[str | None, _list("On each worker's device, such as 400k. Default: the profile's.")] = None,
    host_tokens: Annotated[str | None, _list("In each worker's host cache, such as 2M, or auto. Default: 0.")] = None,
    shared_tokens: Annotated[str | None, _list("In a tier that all workers share, or auto. Default: 0.")] = None,
    goal: Annotated[str | None, _list("Such as first-token.p90=2s, gap.p99=100ms or hits=90% (of the ideal).")] = None,
    requests: Annotated[int | None, Option(min=1, metavar="N", help="Take only the trace's first N.")] = None,
    speed_up: Annotated[float | None, Option(metavar="X", help="Replay the trace X times as fast. Default: 1.")] = None,
    save: Annotated[Path | None, Option("--json", metavar="FILE", help="Save the figures there.")] = None,
    chart: Annotated[Path | None, Option(metavar="FILE", help="Draw the fleets in a .png or .svg file.")] = None,
) -> None:
    """Replay a trace on simulated fleets, to compare or size them. A LIST has commas; every combination is run."""
    from splitfire.bench.runs import save_json
    from splitfire.bench.simulate.chart import draw_study
    from splitfire.bench.simulate.goal import parse_goal
    from splitfire.bench.simulate.profile import COMPUTED, read_profile
    from splitfire.bench.simulate.report import format_study
    from splitfire.bench.simulate.study import run_study
    from splitfire.bench.simulate.workload import arrivals
    from splitfire.bench.trace import read_trace

    trace, profile, save, chart = (path and path.expanduser() for path in (trace, profile, save, chart))
    fleets = {"workers": workers, "routing": routing, "kv_tokens": kv_tokens}
    fleets |= {"host_tokens": host_tokens, "shared_tokens": shared_tokens}
    if fit is not None:
        others = {"goal": goal, "requests": requests, "speed_up": speed_up, "json": save, "chart": chart}
        if trace or not profile:
            raise SplitfireError("--fit needs --profile FILE to save to, and no trace: simulate in a second command")
        refuse(fleets | others, "does not go with --fit: simulate in a second command")
        _fit(fit, flags.clean_secret("--api-key", api_key), profile)
        return
    if not trace:
        raise SplitfireError("give a trace's file to simulate, or --fit ADDRESS to time a server")
    check_outputs({"--json": save, "--chart": chart}, [trace, profile] if profile else [trace])
    check_speed_up(speed_up := 1.0 if speed_up is None else speed_up)
    worker, aim = read_profile(profile) if profile else COMPUTED, None if goal is None else parse_goal(goal)
    setups = _setups(fleets, worker, has_goal=bool(aim))
    study = run_study(trace.name, speed_up, arrivals(read_trace(trace)[:requests], speed_up), worker, setups, aim)
    print(format_study(study, aim), flush=True)
    if save:
        save_json(study, save)
    if chart:
        draw_study(study, aim, chart)
    if aim and not study.recommended:
        raise SplitfireError(f"none of these fleets meets {aim.text}: ask for less, or give more workers or cache")


def _fit(url: str, api_key: str | None, path: Path) -> None:
    import uvloop

    from splitfire.bench.load import show_progress
    from splitfire.bench.runs import save_json
    from splitfire.bench.simulate.probes import measure_profile

    check_outputs({"--profile": path}, [])
    try:
        profile = uvloop.run(measure_profile(base_url(url, "--fit"), api_key, show_progress))
    finally:
        show_progress("")
    save_json(profile, path)
    print(f"Saved {path}: {profile.about}", file=sys.stderr)


def _setups(given: dict[str, str | None], profile: "Profile", *, has_goal: bool) -> list["Setup"]:
    from splitfire.bench.simulate.setup import AUTO, MOST_WORKERS, ROUTINGS, Setup

    def each(name: str, default: str, read: Callable[[str], T | None], form: str) -> list[T]:
        flag, text, values = f"--{name.replace('_', '-')}", default if given[name] is None else given[name] or "", []
        if re.search(r"(^|,)\d{1,3}(,\d{3})+(,|$)", text) and name != "workers":
            raise SplitfireError(f"{flag} {text!r}: commas separate sizes, so write one like 400k or 400000")
        for item in text.lower().split(","):
            if (value := read(item.strip())) is None:
                raise SplitfireError(f"{flag} {item.strip()!r} should be {form}")
            values.append(value)
        return list(dict.fromkeys(values))

    def read_workers(text: str) -> tuple[int, int] | None:
        if match := re.fullmatch(r"(?:([1-9]\d{0,3})\s*\+\s*)?([1-9]\d{0,3})", text):
            prefill = int(match[1] or 0)
            return (total, prefill) if (total := prefill + int(match[2])) <= MOST_WORKERS else None
        return (AUTO, 0) if text == "auto" else None

    def read_tokens(text: str) -> int | None:
        match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?)\s*([km]?)", text)
        tokens = round(float(match[1]) * {"": 1, "k": 10**3, "m": 10**6}[match[2]]) if match else 0
        return tokens if tokens >= profile.page_size else None

    def read_tier(text: str) -> int | None:
        return {"0": 0, "auto": AUTO}.get(text, read_tokens(text))

    size = f"a number of tokens, at least a page of {profile.page_size}, such as 400k or 1.5M"
    tiers = [each(name, "0", read_tier, f"0, auto, or {size}") for name in ("host_tokens", "shared_tokens")]
    workers = "auto" if has_goal and not any(AUTO in tier for tier in tiers) else _WORKERS
    lists: list[list[Any]] = [
        each("routing", ROUTINGS[0], lambda text: text if text in ROUTINGS else None, " or ".join(ROUTINGS)),
        each("workers", workers, read_workers, f"a count, prefill+decode as in 2+6, or auto; {MOST_WORKERS} at most"),
        each("kv_tokens", str(profile.kv_tokens), read_tokens, size),
    ]
    combinations = itertools.islice(itertools.product(*lists, *tiers), _MOST_FLEETS + 1)
    setups = [Setup(policy, total, prefill, *sizes) for policy, (total, prefill), *sizes in combinations]
    if len(setups) > _MOST_FLEETS:
        raise SplitfireError(f"the lists combine into more than {_MOST_FLEETS} fleets: shorten them")
    for setup in setups:
        if (searched := (setup.workers, setup.host_tokens, setup.shared_tokens).count(AUTO)) and not has_goal:
            raise SplitfireError("auto finds the least that meets a goal: give --goal too")
        if searched > 1:
            raise SplitfireError("only one of --workers, --host-tokens and --shared-tokens can be auto")
        if abs(setup.workers) * (setup.kv_tokens + setup.host_tokens) > _MOST_PAGES * profile.page_size:
            raise SplitfireError(f"a fleet of over {_MOST_PAGES:,} pages is too large to simulate: lower its sizes")
    return setups
