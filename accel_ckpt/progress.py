"""A progress bar, shown only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

ProgressCallback = Callable[[int], None]
"""Called with the number of bytes just written. It may raise to stop the work."""


@contextmanager
def progress(title: str, total: int, is_bytes: bool = True, is_shown: bool = True) -> Iterator[ProgressCallback]:
    if not (is_shown and sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich import progress as bars
    from rich.console import Console

    amounts = (bars.DownloadColumn(), bars.TransferSpeedColumn()) if is_bytes else (bars.MofNCompleteColumn(),)
    columns: tuple[str | bars.ProgressColumn, ...]
    columns = (title, bars.BarColumn(), *amounts, bars.TimeRemainingColumn())
    with bars.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(title, total=total)
        yield lambda count: bar.advance(task, count)
