"""Telling data that can't be analysed from a fault in the program."""

import dis
import sys
import traceback

from torchid.cli.terminal import plain


def is_refusal(error: Exception) -> bool:
    """Whether torchid raised this on purpose, or the machine lacks a file or memory."""
    if isinstance(error, OSError | MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    # NumPy raises ValueError for a programmer's slips too, so only our own `raise` statements count.
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return (
        isinstance(error, ValueError)
        and last is not None
        and last.tb_frame.f_globals["__name__"].startswith("torchid.")
        and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    )


def explain(error: Exception) -> str:
    """One line on an error."""
    if is_refusal(error):
        return plain(str(error) or type(error).__name__)
    return plain(f"torchid failed with {type(error).__name__}: {error} (--traceback shows where)")


def complain(subject: object, error: Exception, with_traceback: bool) -> str:
    """Print an error on standard error, and return its message."""
    if with_traceback:
        traceback.print_exception(error)
    print(f"torchid: {plain(subject)}: {explain(error)}", file=sys.stderr)
    return explain(error)
