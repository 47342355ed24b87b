"""Holds signals back while a step writes, so that Ctrl-C leaves a whole step or none.

Python runs a handler between any two bytecodes, so its exception could land between a kernel and the counts.
"""

import ctypes
import signal

# `signal` wraps these two in conversions to enums, which take ten times as long as the calls.
from _signal import getsignal  # type: ignore[import-not-found]
from _signal import signal as setsignal
from collections.abc import Callable
from types import FrameType
from typing import Any

# The signals that users and job schedulers send to stop a run, or to make it save.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGALRM", "SIGUSR1", "SIGUSR2", "SIGXCPU")
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]
_sigaction = ctypes.PyDLL(None).sigaction if hasattr(signal, "siginterrupt") else lambda *_: 0
# Room for a `struct sigaction` on any system.
_Action = ctypes.c_char * 256


def uninterrupted(write: Callable[[], None]) -> None:
    """Call `write`, and then the handlers of the signals that came meanwhile.

    A second Ctrl-C is not held back, so that a step that hangs can still be stopped.
    """
    handlers = {number: handler for number in _SIGNALS if callable(handler := getsignal(number))}
    actions: dict[int, Any] = {}
    held: dict[int, FrameType | None] = {}
    is_writing = True

    def hold(number: int, frame: FrameType | None) -> None:
        if is_writing and not (number == signal.SIGINT and number in held):
            held[number] = frame
        else:
            held.pop(number, None)
            handlers[number](number, frame)

    try:
        for number in handlers:
            # Setting Python's handler also resets the system's, which a native library may have replaced.
            _sigaction(number, None, action := _Action())
            actions[number] = action
            try:
                setsignal(number, hold)
            except ValueError:  # This is not the main thread, and handlers run only there.
                actions.clear()
                break
        write()
    finally:
        is_writing = False
        for number, action in actions.items():
            setsignal(number, handlers[number])
            _sigaction(number, action, None)
        if held:
            _deliver(held, handlers)


def _deliver(held: dict[int, FrameType | None], handlers: dict[int, Any]) -> None:
    """Run every handler, also if an earlier one raises."""
    number = next(iter(held))
    try:
        handlers[number](number, held.pop(number))
    finally:
        if held:
            _deliver(held, handlers)
