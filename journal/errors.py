"""The errors that the journal raises."""


class JournalLocked(Exception):
    """Another process has the journal open."""


class JournalUnusable(Exception):
    """The journal cannot be used until an operator acts.

    The file is missing, empty or damaged, has an unknown format, or is on a network file system.
    """


class JournalUnavailable(Exception):
    """A read or write failed, perhaps only briefly. A failed write may still be on disk."""
