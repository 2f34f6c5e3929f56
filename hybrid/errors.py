"""The errors that a user is meant to read. The command line prints them in a line or two, with no traceback."""


class HybridError(Exception):
    """A run could not finish. Exit code 1."""


class UsageError(HybridError, ValueError):
    """Bad usage or bad input. The message names the place, the cause and the fix. Exit code 2."""
