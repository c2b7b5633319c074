"""Saves a run as JSON, and reads it back."""

from pathlib import Path

import msgspec

from splitfire.bench.stats import Figures
from splitfire.checkpoint.files import read_json, typed
from splitfire.errors import SplitfireError

FORMAT_VERSION = 1


class Settings(msgspec.Struct):
    url: str
    model: str
    seed: int
    token_ids: tuple[int, int]  # the lowest and the highest in prompts
    traffic: str  # chat, agent, or a trace's file name
    shape: dict[str, int | float]  # the traffic's flags, with defaults filled in


class Run(msgspec.Struct):
    format_version: int
    started: str
    settings: Settings
    figures: Figures


def save_run(run: Run, path: Path) -> None:
    try:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(run)) + b"\n")
    except OSError as error:
        raise SplitfireError(f"cannot write {path}: {error.strerror}") from None


def read_run(path: Path) -> Run:
    values = read_json(path)
    if "format_version" not in values:
        raise SplitfireError(f"{path} is not a run that `splitfire bench --json` saved")
    if (version := values["format_version"]) != FORMAT_VERSION:
        raise SplitfireError(f"{path} has format version {version}, but this splitfire reads {FORMAT_VERSION}")
    return typed(values, Run, path)
