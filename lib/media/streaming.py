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
