"""Writing files so that a reader, or an interrupted run, never sees half of one."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A scratch folder whose files move into ``folder``, each in one step, if the block succeeds."""
    with TemporaryDirectory(prefix=".torchid-", dir=folder) as stage:
        yield Path(stage)
        for file in sorted(Path(stage).iterdir()):
            file.replace(folder / file.name)
