"""What the node tells an operator when it will not do something."""


class Refused(Exception):
    """Nothing was changed. `code` is for scripts and stays the same; the message is for people."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
