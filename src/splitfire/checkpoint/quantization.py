"""Describes how a checkpoint's linear layers are quantized, in the same terms whichever tool quantized them."""

import fnmatch
import re
from functools import lru_cache
from itertools import combinations
from typing import Literal

from msgspec import Struct, field

MXFP4_GROUP = 32  # the inputs that share a scale
NVFP4_GROUP = 16
REGEX = "re:"  # marks an entry in a list of modules as a regular expression
PER_TENSOR = (0, 0)
PER_CHANNEL = (1, 0)

Kind = Literal["int4", "int8", "fp8", "mxfp4", "nvfp4"]
Method = Literal["fp8", "mxfp4", "compressed-tensors", "modelopt", "awq", "gptq"]

_USUAL_METHODS: dict[Kind, Method] = {
    "int4": "compressed-tensors",
    "int8": "compressed-tensors",
    "fp8": "fp8",
    "mxfp4": "mxfp4",
    "nvfp4": "modelopt",
}
_MXFP4_WEIGHTS = (".experts.gate_up_proj", ".experts.down_proj")  # the method `mxfp4` leaves all others as they are


class Quantization(Struct, frozen=True, omit_defaults=True):
    """A scheme of quantization, and the modules that have it.

    This is hashed into the keys of cached pages, so a new field needs a default that describes the earlier formats.
    An entry in a list of modules is a name, or "re:" and a regular expression.
    """

    kind: Kind
    block: tuple[int, int]  # how many outputs and inputs share a scale; 0 means all of them
    # The modules that are not quantized. Page keys include this even when it is empty, which the factory brings about.
    skipped: tuple[str, ...] = field(default_factory=lambda: ())
    other_method: Method | None = None  # set only where `method` is not the usual one for the kind
    has_zero_points: bool = False
    zero_points_less_one: bool = False  # the first GPTQ format stores each zero point minus one
    act_order: bool = False  # whether a tensor gives each input's group, so that a group's inputs are scattered
    weights_only: bool = False  # whether FP8 weights were made for activations that are not FP8
    targets: tuple[str, ...] = ()  # the modules that have this scheme; none stands for all
    overrides: tuple["Quantization", ...] = ()  # the schemes that take precedence for their targets, in order

    @property
    def method(self) -> Method:
        """The convention that the tensors' names and packing follow."""
        return self.other_method or _USUAL_METHODS[self.kind]

    @property
    def schemes(self) -> tuple["Quantization", ...]:
        """Every scheme that the checkpoint has, in order of precedence."""
        return (*self.overrides, self)

    def declared_for(self, module: str) -> "Quantization | None":
        """Return the scheme that the config gives the module with this name, or None if it is not quantized."""
        if self.method == "mxfp4" and not module.endswith(_MXFP4_WEIGHTS):
            return None
        if self._lists(self.skipped, module):
            return None
        return next((scheme for scheme in self.schemes if scheme.is_aimed_at(module)), None)

    def is_aimed_at(self, module: str) -> bool:
        """Return whether the module is among this scheme's targets, and is not one that the scheme skips."""
        is_target = not self.targets or self._lists(self.targets, module)
        return is_target and not self._lists(self.skipped, module)

    def _lists(self, entries: tuple[str, ...], module: str) -> bool:
        """Return whether one of the entries names the module. A name may leave out the module's outer parents."""
        names, patterns = _split_entries(entries)
        words = module.split(".")
        # For compressed-tensors, a name does not include the modules under it.
        includes_children = self.method != "compressed-tensors"
        for start, end in combinations(range(len(words) + 1), 2):
            if (includes_children or end == len(words)) and ".".join(words[start:end]) in names:
                return True
        return any(pattern.match(module) for pattern in patterns)


def other_method(kind: Kind, method: Method) -> Method | None:
    """Return the value of `Quantization.other_method` for a kind of weights that follows this method."""
    return None if _USUAL_METHODS[kind] == method else method


def from_unmarked(name: str) -> str:
    """Return the entry for a name from a list that does not mark its patterns.

    A name with a star is a regular expression, as it is for transformers. If it cannot be one, it is a glob.
    """
    if "*" not in name:
        return name
    try:
        re.compile(name)
    except re.error:
        return from_glob(name)
    return REGEX + name


def from_glob(glob: str) -> str:
    """Return the entry for the modules that match a glob, and for the modules under them."""
    if "*" not in glob:
        return glob
    return f"{REGEX}{fnmatch.translate(glob)}|{fnmatch.translate(f'{glob}.*')}"


@lru_cache(maxsize=64)
def _split_entries(entries: tuple[str, ...]) -> tuple[frozenset[str], list[re.Pattern[str]]]:
    """Return a list's names and its patterns. Some configs list tens of thousands of modules."""
    names = frozenset(entry.strip(".") for entry in entries if not entry.startswith(REGEX))
    patterns = [re.compile(entry.removeprefix(REGEX)) for entry in entries if entry.startswith(REGEX)]
    return names, patterns
