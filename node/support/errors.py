"""The error with which the node refuses a request, and a way to unwrap an exception group."""


class Refused(Exception):
    """The node will not do what was asked, and has changed nothing.

    `code` is for scripts and stays the same between releases. The message is for people.
    """

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def first_error(error: BaseException) -> BaseException:
    """Return the first exception inside the groups that nested nurseries have wrapped around it."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
