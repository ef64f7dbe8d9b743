"""Pads parameters so that no quantization group holds elements of two parameters.

A group has one scale. Small values that shared it with another parameter's large values would be
rounded away. In NVFP4, the same goes for the elements that share a tensor scale.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from xfer._formats import NVFP4, Compression, format_of
from xfer._nvfp4 import TENSOR_SPAN


class PaddedLayout:
    """A layout of parameters in which each starts a new group, and zeros fill the gaps.

    A row holds the parameters in one rank's part of a collective. The methods take flat tensors
    with any number of rows.
    """

    def __init__(self, counts: Sequence[int], how: Compression) -> None:
        found = format_of(how.format)
        group_size = TENSOR_SPAN if found == NVFP4 else found.group_size
        # The last parameter needs no gap, because the library ends each row with a short group.
        gaps = [*(-count % group_size for count in counts[:-1]), 0]
        self.width = sum(counts)
        self.padded_width = self.width + sum(gaps)
        self._counts_and_gaps = [each for pair in zip(counts, gaps, strict=True) for each in pair]
        # Merge parameters that have no gap between them into runs, each of which takes one copy.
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
        """Returns a view of each parameter, with the shape (rows, count)."""
        return tuple(padded.view(-1, self.padded_width).split(self._counts_and_gaps, 1))[::2]

    def clear_gaps(self, padded: Tensor) -> None:
        torch._foreach_zero_(self._split(padded)[1::2])

    def room_for(self, plain: Tensor) -> Tensor:
        """Returns a buffer for the padded form of `plain`, or `plain` if there are no gaps."""
        if not self.has_gaps:
            return plain
        return plain.new_empty(plain.numel() // self.width * self.padded_width)

    def pad(self, plain: Tensor, room: Tensor | None = None) -> Tensor:
        """Returns a padded copy, in `room` if given. Without gaps, returns `plain` itself."""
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
