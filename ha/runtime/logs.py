"""Logging that never makes the event loop wait for a disk or a pipe."""

import logging
import queue
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import QueueHandler, QueueListener, RotatingFileHandler

from ha.config.model import LogConfig
from ha.errors import HaError

_FLUSH_TIMEOUT_S = 2.0


class _Dropping(QueueHandler):
    def enqueue(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            super().enqueue(record)


def set_levels(config: LogConfig) -> None:
    logging.getLogger().setLevel(config.level)
    for name, level in config.loggers.items():
        logging.getLogger(name).setLevel(level)


@contextmanager
def logging_to(config: LogConfig) -> Iterator[None]:
    output: logging.Handler = logging.StreamHandler(sys.stderr)
    if config.dir:
        path = config.dir / "patroni.log"  # where log shippers already look
        try:
            output = RotatingFileHandler(path, "a", config.file_size, config.file_num)
        except OSError as error:
            raise HaError(f"log.dir: cannot write {path}: {error.strerror}") from error
    output.setFormatter(logging.Formatter(config.format, config.dateformat))
    records: queue.Queue[logging.LogRecord] = queue.Queue(config.max_queue_size)
    logging.getLogger().addHandler(_Dropping(records))
    set_levels(config)
    QueueListener(records, output).start()
    try:
        yield
    finally:
        with records.all_tasks_done:
            records.all_tasks_done.wait_for(lambda: not records.unfinished_tasks, _FLUSH_TIMEOUT_S)
