"""Python 3.11 and later keep frames in chunks of 16 KiB, and unmap a chunk as soon as it is empty.

Tracers call and return across a chunk's edge all the time, and those system calls and page faults took a
tenth of the suite's time. A frame of just over 1 MiB gets a chunk of 2 MiB, whose rest holds all deeper ones.
"""


def with_stack_room(function, /, *args, **kwargs):
    return function(*args, **kwargs)


with_stack_room.__code__ = with_stack_room.__code__.replace(co_stacksize=2**17)
