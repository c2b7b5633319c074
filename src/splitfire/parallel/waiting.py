"""Waits for torch.distributed's operations, and holds their errors back until their cause has been reported."""

import time
from collections.abc import Callable, Sequence
from typing import Any

ERROR_DELAY_S = 3.0


def finish(start: Callable[[], Sequence[Any]]) -> None:
    """Call `start`, and wait for the operations that it returns. On a GPU the stream waits, and the host does not."""
    delay_errors(lambda: [work.wait() for work in start() if work is not None])


def delay_errors(work: Callable[[], Any]) -> Any:
    """Return the result of `work`, but delay any RuntimeError.

    Most likely such an error means that a rank has died, and another thread is about to report which rank.
    """
    try:
        return work()
    except RuntimeError:
        time.sleep(ERROR_DELAY_S)
        raise
