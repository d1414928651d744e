"""Limits on how many bytes may be buffered at once."""


class Budget:
    """A limit on how many bytes, or other units, may be held at once.

    What is taken also counts against the parent budget, except for the first `reserve` units.
    Those stay available even when other children have used up the parent.
    """

    def __init__(self, limit: int, parent: "Budget | None" = None, reserve: int = 0) -> None:
        self.left = limit
        self._parent = parent
        self._shared = limit - reserve  # With less than this left, the parent is drawn on.

    def take(self, size: int) -> bool:
        left = self.left - size
        if left < 0:
            return False
        parent = self._parent
        if left < self._shared and parent and not parent.take(min(size, self._shared - left)):
            return False
        self.left = left
        return True

    def give_back(self, size: int) -> None:
        if self.left < self._shared and self._parent:
            self._parent.give_back(min(size, self._shared - self.left))
        self.left += size
