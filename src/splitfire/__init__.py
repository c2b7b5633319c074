"""An inference platform for agents on large language models.

The names below are the whole Python interface. Every submodule is internal.
"""

from typing import TYPE_CHECKING

from splitfire.errors import RequestError, SplitfireError

if TYPE_CHECKING:
    from splitfire.llm import LLM

__all__ = ["LLM", "RequestError", "SplitfireError"]


def __getattr__(name: str) -> object:
    if name == "LLM":  # imported on demand, since workers import this package too
        from splitfire.llm import LLM

        return LLM
    raise AttributeError(f"module 'splitfire' has no attribute {name!r}")
