"""The child process in which a camera's driver runs.

Drivers can hang, hold the GIL or crash when a cable is pulled. In a separate process they cannot block the program that
reads the frames. The parent sends the pickled driver and settings on standard input. This process sends pickled frames,
log records and errors on standard output, which only the parent reads.
"""

import logging
import os
import pickle
import signal
import sys
import threading
from contextlib import closing, suppress
from logging.handlers import QueueHandler
from types import SimpleNamespace

from edge_rgbd.errors import InputError, UnavailableError


def main() -> None:
    """Run the driver that the parent sends, and send back what it yields until it ends or the parent stops it."""
    # Redirect standard output to standard error, so that nothing a driver prints can corrupt the pickled stream.
    to_parent = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    # Leave Ctrl-C to the parent, which then stops this process with SIGTERM so that the camera is released.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    driver, settings = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_stop_with_parent, daemon=True).start()

    def send(item: object) -> None:
        pickle.dump(item, to_parent, pickle.HIGHEST_PROTOCOL)
        to_parent.flush()

    # Send log records to the parent too, so that its logging configuration applies to them.
    package_logger = logging.getLogger("edge_rgbd")
    package_logger.addHandler(QueueHandler(SimpleNamespace(put_nowait=send)))
    package_logger.setLevel(logging.INFO)
    with suppress(BrokenPipeError), to_parent:
        try:
            with closing(driver.read_frames(settings)) as frames:
                for event in frames:
                    send(event)
        except (InputError, UnavailableError) as error:
            send(error)


def _stop_with_parent() -> None:
    """Wait until standard input closes, as it does when the parent exits, and then stop this process."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    main()
