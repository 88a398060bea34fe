"""Runs a training script for two steps, and prints the second's arithmetic in FLOP.

    python -m tools.benchmarks.count_flops train_codec.py --config_path ...

It counts matrix products, convolutions and attention; not LSTMs, FFTs or splatting.
"""

import os
import runpy
import sys
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

ATEN = torch.ops.aten
FORMULAS = flop_registry | {
    ATEN._scaled_dot_product_flash_attention_for_cpu: flop_registry[
        ATEN._scaled_dot_product_flash_attention
    ],
    ATEN._scaled_dot_product_flash_attention_for_cpu_backward: flop_registry[
        ATEN._scaled_dot_product_flash_attention_backward
    ],
}


class Counter(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if op.overloadpacket in FORMULAS:
            self.total += FORMULAS[op.overloadpacket](*args, **kwargs or {}, out_val=result)
        return result


def main() -> None:
    counter = Counter()
    first_seen = dict[torch.optim.Optimizer, int]()

    def stepped(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if optimizer in first_seen:
            print(counter.total - first_seen[optimizer], flush=True)
            os._exit(0)
        first_seen[optimizer] = counter.total

    register_optimizer_step_post_hook(stepped)
    sys.argv = sys.argv[1:]
    with counter:
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
