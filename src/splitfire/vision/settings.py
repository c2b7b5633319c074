"""Reads and checks the settings that several kinds of preprocessor and tower have."""

from pathlib import Path

from splitfire.checkpoint.families import Values
from splitfire.errors import SplitfireError


def picked(values: Values, *keys: str, **renamed: str) -> Values:
    """Return those of the keys that are set. `renamed` gives a new name, and the key whose value it takes."""
    names = {key: key for key in keys} | renamed
    return {name: values[key] for name, key in names.items() if values.get(key) is not None}


def section(values: Values, key: str, path: Path) -> Values:
    """Return a nested object, which is empty if it is not set."""
    nested = values.get(key) or {}
    if not isinstance(nested, dict):
        raise SplitfireError(f"{path}: {key} should be an object")
    return nested


def tower_rope(tower: Values, path: Path) -> Values:
    """Return `rope_theta`, if a tower's config gives it."""
    rope = section(tower, "rope_parameters", path)
    if rope.get("rope_type") != "axial":  # which is transformers' newer name for a tower's default
        require(rope, {"rope_type": "default"}, path)
    return picked(tower | rope, "rope_theta")


def check_rotated_heads(size: int, heads: int, path: Path) -> None:
    """Refuse heads that rope cannot divide into pairs, half of them for rows and half for columns."""
    if size % (4 * heads):
        raise SplitfireError(f"{path}: the size of the vision tower's heads is not a multiple of 4")


def pixel_scaling(settings: Values) -> Values:
    """Return the values of `Vision.rescale_factor`, `image_mean` and `image_std` that the settings give."""
    scaling = picked(settings, "rescale_factor", "image_mean", "image_std")
    if not settings.get("do_rescale", True):
        scaling["rescale_factor"] = 1
    if not settings.get("do_normalize", True):
        scaling |= {"image_mean": 0, "image_std": 1}
    for key in ("image_mean", "image_std"):
        if isinstance(scaling.get(key), int | float):
            scaling[key] = [scaling[key]] * 3
    return scaling


def require(values: Values, only_values: Values, path: Path) -> None:
    """Refuse any setting that differs from the only value that is implemented for it."""
    for key, only_value in only_values.items():
        if values.get(key) not in (None, only_value):
            raise SplitfireError(f"{path}: {key} {values[key]!r} is not supported for images")
