"""Runs a script, with a fault in some of the last rank's batches.

plant_fault.py nan|crash BATCH_NUMBERS train_x.py ...
"""

import itertools
import runpy
import sys

import torch
import torch.distributed as dist

from lib.datasets import base

kind, numbers, sys.argv = sys.argv[1], sys.argv[2].split(","), sys.argv[3:]
counter, to_device = itertools.count(1), base.to_device


def faulty(batch, device):
    if str(next(counter)) in numbers and dist.get_rank() == dist.get_world_size() - 1:
        if kind == "crash":
            raise ZeroDivisionError("the planted fault")
        for name, tensor in batch.items():
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                batch[name] = tensor * torch.nan
    return to_device(batch, device)


base.to_device = faulty
if sys.argv[0] == "-m":
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")
else:
    runpy.run_path(sys.argv[0], run_name="__main__")
