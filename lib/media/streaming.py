"""Running a model over a signal of any length in bounded memory. Time is the last axis."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction

import torch
from torch import Tensor


def in_blocks(pieces: Iterable[Tensor], size: int) -> Iterator[Tensor]:
    """The same signal in blocks of `size`; the last may be shorter."""
    held: list[Tensor] = []
    length = 0
    for piece in pieces:
        held.append(piece)
        length += piece.shape[-1]
        if length >= size:
            signal = torch.cat(held, -1)
            length = length % size
            whole = signal.shape[-1] - length
            yield from signal[..., :whole].split(size, -1)
            held = [signal[..., whole:]]
    if length:
        yield torch.cat(held, -1)


def apply_in_chunks(
    function: Callable[[Tensor], Tensor],
    pieces: Iterable[Tensor],
    size: int,
    context: int,
    stretch: Fraction = Fraction(1),
) -> Iterator[Tensor]:
    """`function` of the whole signal, if it looks no further than `context` either way.

    Its output is `stretch` times as long as its input. `size` and `context` must be whole numbers
    of output steps.
    """
    before = None
    blocks = itertools.chain(in_blocks(pieces, max(size, context)), [None])
    for block, following in itertools.pairwise(blocks):
        assert block is not None
        after = None if following is None else following[..., :context]
        output = function(torch.cat([p for p in (before, block, after) if p is not None], -1))
        first = 0 if before is None else int(context * stretch)
        yield output[..., first : first + math.ceil(block.shape[-1] * stretch)]
        before = block[..., -context:]


def apply_causally(
    function: Callable[[Tensor], Tensor],
    pieces: Iterable[Tensor],
    size: int,
    context: int,
    stretch: Fraction,
    ahead: int = 0,
    least: int = 0,
) -> Iterator[Tensor]:
    """As `apply_in_chunks`, but each output comes as soon as the pieces have brought its input.

    `function` looks `context` back and `ahead` forward. It gets no fewer than `least` steps, unless
    the whole signal is shorter.
    """
    held = None
    done = 0  # of `held`, the context whose output has gone
    for part in (part for piece in pieces for part in piece.split(size, -1)):
        held = part if held is None else torch.cat([held, part], -1)
        whole = held.shape[-1] - held.shape[-1] % stretch.denominator
        ready = whole - ahead
        if ready > done and whole >= least:
            yield function(held[..., :whole])[..., int(done * stretch) : int(ready * stretch)]
            done = min(ready, context)
            held = held[..., ready - done :]
    if held is not None and held.shape[-1] > done:
        yield function(held)[..., int(done * stretch) :]
