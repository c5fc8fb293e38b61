"""Progress bars for long work."""

from typing import Any

_DELAY_SECONDS = 2.0


def progress_bar(total: int | None, description: str, progress: bool | None) -> Any:
    """A tqdm bar, to use in a ``with`` block.

    ``None`` shows it on a terminal or in a notebook once the work passes two seconds; ``True`` always shows
    it and ``False`` never does.
    """
    from tqdm.auto import tqdm

    if progress is None:
        return tqdm(total=total, desc=description, leave=False, disable=None, delay=_DELAY_SECONDS)
    return tqdm(total=total, desc=description, leave=False, disable=not progress)
