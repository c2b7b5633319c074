"""The errors that users are meant to read."""


class SplitfireError(Exception):
    """A problem that the user can fix. Its message is one line naming the cause."""


class RequestError(SplitfireError):
    """One request was refused or failed; the others carry on.

    Keep varying numbers out of the message: some coding agents retry any error whose text contains 429 or 500.
    """

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.status = status


def first_line(error: BaseException) -> str:
    """What a library's exception has to say, short enough to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
