"""Repairs standard streams that a job scheduler has closed."""

import os
import sys


def reopen_closed() -> None:
    """Open the null device for each closed stream, or the next file opened would take its descriptor."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        try:
            os.fstat(number)
        except OSError:
            # `open` takes the lowest free descriptor.
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
