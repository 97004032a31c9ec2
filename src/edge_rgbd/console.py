"""Progress bars and log messages.

The library only logs. The command line calls `show_messages`, which prints the log on standard error.
"""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar

from rich.console import Console

from edge_rgbd.hardware import core_count

T = TypeVar("T")
R = TypeVar("R")

logger = logging.getLogger(__name__)

_PACKAGE_LOGGER = logging.getLogger("edge_rgbd")
_LOG_EVERY_S = 15
# More threads than this would only wait for Python's global interpreter lock.
_MAX_THREADS = 4


def torchrun_rank() -> int | None:
    """Return this process's rank if `torchrun` started it, or else None. Ranks above 0 print nothing."""
    return int(os.environ["RANK"]) if "TORCHELASTIC_RUN_ID" in os.environ else None


# Rich's markup is off because messages contain users' paths and class names, which may have square brackets.
_stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=bool(torchrun_rank()))


class _ConsoleHandler(logging.Handler):
    """Prints each log message without a prefix, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        # Standard error may be redirected to a full disk, and that must not stop the command.
        with suppress(OSError):
            _stderr.print(record.getMessage())


_HANDLER = _ConsoleHandler()


def show_messages() -> None:
    """Print the library's messages and progress on standard error from now on, as the command line does."""
    _PACKAGE_LOGGER.addHandler(_HANDLER)
    _PACKAGE_LOGGER.setLevel(logging.INFO)


@contextmanager
def without_root_messages() -> Iterator[None]:
    """Drop what another library logs straight to the root logger, and leave the logging set-up as it was.

    `logging.warning` gives a root logger without handlers one of its own, which would print our messages a second time.
    """
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    logging.root.addFilter(_drop_record)
    try:
        yield
    finally:
        logging.root.removeFilter(_drop_record)
        logging.root.removeHandler(handler)


def _drop_record(_: logging.LogRecord) -> bool:
    return False


def shows_messages() -> bool:
    """Return whether `show_messages` has been called in this process."""
    return _HANDLER in _PACKAGE_LOGGER.handlers


def write_result(result: bytes) -> None:
    """Write bytes to standard output unchanged, whatever the locale."""
    sys.stdout.buffer.write(result)
    sys.stdout.buffer.flush()


def format_list(names: Iterable[object], max_count: int = 30) -> str:
    """Join distinct names with commas. Those beyond the first `max_count` are only counted."""
    unique = list(dict.fromkeys(map(str, names)))
    return ", ".join(unique[:max_count]) + (f" and {len(unique) - max_count} more" if len(unique) > max_count else "")


def progress(items: Iterable[T], description: str, *, total: int) -> Iterator[T]:
    """Yield the items, and show a progress bar on a terminal or log the count every 15 seconds."""
    if _draws_on_terminal():
        from rich.progress import track

        yield from track(items, description, total=total, console=_stderr, transient=True)
        return
    log = _make_rate_limited_log()
    for done, item in enumerate(items):
        log(f"{description}: {done} of {total}")
        yield item


def map_in_threads(work: Callable[[T], R], items: Sequence[T], description: str) -> list[R]:
    """Call `work` on each item in a thread pool, show progress, and return the results in order.

    This is faster only for work that releases the global interpreter lock, such as OpenCV, hashing and disk reads.
    """
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(min(core_count(), _MAX_THREADS))
    try:
        return list(progress(pool.map(work, items), description, total=len(items)))
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def status_line() -> Iterator[Callable[[str], None]]:
    """Yield a function that shows a one-line status.

    On a terminal, each text replaces the previous one. Otherwise, at most one text is logged every 15 seconds.
    """
    if not _draws_on_terminal():
        yield _make_rate_limited_log()
        return
    from rich.live import Live
    from rich.text import Text

    with Live(console=_stderr, refresh_per_second=8, transient=True, redirect_stdout=False) as live:
        yield lambda text: live.update(Text(text))


def _draws_on_terminal() -> bool:
    return shows_messages() and _stderr.is_terminal


def _make_rate_limited_log() -> Callable[[str], None]:
    """Return a function that logs its text only if `_LOG_EVERY_S` seconds have passed since it last did."""
    logged_at = time.monotonic()

    def log(text: str) -> None:
        nonlocal logged_at
        if time.monotonic() - logged_at > _LOG_EVERY_S:
            logger.info(text)
            logged_at = time.monotonic()

    return log
