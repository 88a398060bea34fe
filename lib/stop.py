"""Stopping all ranks at one step when any of them is asked to."""

import signal

import torch
import torch.distributed as dist

SIGNALS = (signal.SIGTERM, signal.SIGINT)


class StopSignal:
    def __init__(self) -> None:
        self.received = False
        for number in SIGNALS:
            signal.signal(number, self._receive)

    def _receive(self, *_: object) -> None:
        self.received = True

    def agreed(self) -> bool:
        """A collective, on the CPU: all ranks must call it once a step."""
        votes = torch.tensor(int(self.received))
        dist.all_reduce(votes)
        return bool(votes)


def ignore_stop_signals(_worker_id: int) -> None:
    """torchrun signals the loader workers too, and a dead worker would end its rank unsaved."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
