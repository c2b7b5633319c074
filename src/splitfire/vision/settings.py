"""Checks the settings that every image preprocessor of transformers has."""

from pathlib import Path

from splitfire.checkpoint.families import Values
from splitfire.errors import SplitfireError


def pixel_scaling(settings: Values) -> Values:
    """Return the values of `Vision.rescale_factor`, `image_mean` and `image_std` that the settings give."""
    scaling: Values = {key: settings[key] for key in ("rescale_factor", "image_mean", "image_std") if key in settings}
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
