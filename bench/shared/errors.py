"""Failures that the command line reports as a message, without a traceback."""


class BenchError(Exception):
    """The benchmark cannot run as asked."""


class Disagreement(BenchError):
    """A row computes something other than the reference, so its speed would mean nothing."""
