"""Lays parameters out so that no quantization group holds elements of two of them.

A group has one scale, so small values that share it with another parameter's large ones are lost.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from xfer._formats import Compression, format_of


class PaddedLayout:
    """Rows of parameters, in which each parameter begins a group and zeros fill the gaps.

    A row is one rank's part of a collective. Tensors are flat, and may have any number of rows.
    """

    def __init__(self, counts: Sequence[int], how: Compression) -> None:
        group_size = format_of(how.format).group_size
        # The library ends a row with a short group by itself.
        gaps = [*(-count % group_size for count in counts[:-1]), 0]
        self.width = sum(counts)
        self.padded_width = self.width + sum(gaps)
        self._counts_and_gaps = [each for pair in zip(counts, gaps, strict=True) for each in pair]
        # Parameters with no gap between them are copied as one.
        self._runs, self._runs_and_gaps, run = [], [], 0
        for index, (count, gap) in enumerate(zip(counts, gaps, strict=True)):
            run += count
            if gap or index == len(gaps) - 1:
                self._runs.append(run)
                self._runs_and_gaps += [run, gap]
                run = 0

    @property
    def has_gaps(self) -> bool:
        return self.padded_width > self.width

    def parameters_in(self, padded: Tensor) -> Sequence[Tensor]:
        """Views of the shape (rows, count)."""
        return tuple(padded.view(-1, self.padded_width).split(self._counts_and_gaps, 1))[::2]

    def clear_gaps(self, padded: Tensor) -> None:
        torch._foreach_zero_(self._split(padded)[1::2])

    def room_for(self, plain: Tensor) -> Tensor:
        """Where a call leaves the result that `unpad` then puts in `plain`."""
        if not self.has_gaps:
            return plain
        return plain.new_empty(plain.numel() // self.width * self.padded_width)

    def pad(self, plain: Tensor, room: Tensor | None = None) -> Tensor:
        """A copy, in `room` if that is given, or without gaps `plain` itself."""
        padded = self.room_for(plain) if room is None else room
        if self.has_gaps:
            pieces = self._split(padded)
            torch._foreach_copy_(pieces[::2], plain.view(-1, self.width).split(self._runs, 1))
            torch._foreach_zero_(pieces[1::2])
        return padded

    def unpad(self, padded: Tensor, plain: Tensor) -> None:
        if self.has_gaps:
            runs = plain.view(-1, self.width).split(self._runs, 1)
            torch._foreach_copy_(runs, self._split(padded)[::2])

    def _split(self, padded: Tensor) -> tuple[Tensor, ...]:
        return tuple(padded.view(-1, self.padded_width).split(self._runs_and_gaps, 1))
