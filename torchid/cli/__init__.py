"""The ``torchid`` program. This module and the parser import nothing slow, so that ``--help`` is instant."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence

from torchid.cli.arguments import parse

_OBJECTS_PER_COLLECTION = 200_000


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, as the ``torchid`` program does.

    Parameters
    ----------
    argv : sequence of str, optional
        The arguments after the program's name. By default those of this process.

    Returns
    -------
    int
        The exit status: 0, 1 for bad data, or 130 for Ctrl-C. Bad arguments raise ``SystemExit(2)``.

    Examples
    --------
    >>> import numpy as np
    >>> from torchid.cli import main
    >>> np.save("cube.npy", np.random.default_rng(0).uniform(size=(500, 3)))
    >>> main(["estimate", "cube.npy"])
    cube.npy
      Dimension  The intrinsic dimension is ...
    0
    """
    args = parse(argv)
    if argv is None:
        # The imports make millions of objects and no garbage, so searching them only costs time.
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        atexit.register(gc.freeze)
    try:
        if args.command == "doctor":
            from torchid.cli import doctor

            status = doctor.run()
        else:
            from torchid.cli import commands

            status = commands.run(args)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        print("torchid: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # Python flushes once more at exit, and would report the closed pipe then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
