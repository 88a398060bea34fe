"""A pool of processes that tells which item killed one, and that never outlives its parent.

The standard library's pools do neither: one death breaks or hangs them.
"""

import itertools
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass
class Died:
    """Stands for the result of an item whose worker ended without one."""

    reason: str


@dataclass
class _Raised:
    error: Exception


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _serve(function: Callable[[Any], Any], pipe: multiprocessing.connection.Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches all; the parent acts on it
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        while True:
            item = pipe.recv()
            try:
                result = function(item)
            except Exception as error:
                error.add_note(traceback.format_exc())
                result = _Raised(error)
            pipe.send(result)


class _Worker:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(function, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def send(self, item: Any) -> None:
        self.item = item
        with suppress(ConnectionError):  # `receive` reports the death
            self.pipe.send(item)

    def receive(self) -> Any:
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()
        status = self.process.exitcode or 0
        if status == -signal.SIGKILL:
            return Died("its worker was killed, perhaps for lack of memory")
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return Died(f"its worker died ({cause})")


def _results(
    function: Callable[[Any], Any], items: Iterator[Any], count: int, started: list[_Worker]
) -> Iterator[tuple[Any, Any]]:
    busy: dict[Any, _Worker] = {}

    def give(item: Any, worker: _Worker | None) -> None:
        if worker is None or not worker.process.is_alive():
            worker = _Worker(function)
            started.append(worker)
        worker.send(item)
        busy[worker.pipe] = worker

    for item in itertools.islice(items, count):
        give(item, None)
    while busy:
        worker = busy.pop(multiprocessing.connection.wait(busy)[0])
        finished = worker.item
        result = worker.receive()
        if isinstance(result, _Raised):
            raise result.error
        for item in itertools.islice(items, 1):
            give(item, worker)
        yield finished, result


@contextmanager
def parallel_map(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Iterator[Iterator[tuple[Item, Result | Died]]]:
    """Each item with its result, as they finish. With no workers, it runs in this process."""
    if not workers:
        yield ((item, function(item)) for item in items)
        return
    started: list[_Worker] = []
    # An exception, so that the caller can clean up after its workers.
    handler = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        yield _results(function, iter(items), workers, started)
    finally:
        for worker in started:
            worker.process.kill()
        for worker in started:
            worker.process.join()
        signal.signal(signal.SIGTERM, handler)
