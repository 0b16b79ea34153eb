"""Memory formats, as padding, reshaping and transposing of the logical tensor."""

import numpy as np

Shape = tuple[int, ...]

# The logical axes in storage order. The block of channels is stored after them.
CHANNEL_BLOCKED = {"NC1HWC0": "NCHW", "NC1DHWC0": "NCDHW", "NDC1HWC0": "NDCHW"}
BLOCKED = (*CHANNEL_BLOCKED, "FRACTAL_NZ")


class Format:
    """How `name` stores a logical tensor. Only blocked formats use `block`, which is C0.

    `owners` holds the logical axis of each physical one, or None for an added unit axis.
    """

    def __init__(self, name: str, ori_shape: Shape, ori_format: str, block: int) -> None:
        self.name, self.ori_shape, self.ori_format = name, ori_shape, ori_format
        rank = len(ori_shape)
        self.owners: list[int | None] = list(range(rank))
        self.blocks: dict[int, int] = {}
        if name == "FRACTAL_NZ":
            self.blocks = {rank - 2: 16, rank - 1: block}
            self.owners = [*range(rank - 2), rank - 1, rank - 2, rank - 2, rank - 1]
        elif name in CHANNEL_BLOCKED:
            letters = ori_format if rank == len(ori_format) else ori_format[1 : 1 + rank]
            self.blocks = {letters.index("C"): block}
            stored = CHANNEL_BLOCKED[name] + "C"
            self.owners = [letters.index(c) if c in letters else None for c in stored]
        elif is_permutation(name, ori_format, rank):
            self.owners = [ori_format.index(letter) for letter in name]
        # Sorting by owner puts each axis's block count just before its block.
        self._places = sorted(range(len(self.owners)), key=lambda p: self.owners[p] or 0)

    @property
    def shape(self) -> Shape:
        return tuple(map(self._extent, range(len(self.owners))))

    def pack(self, logical: np.ndarray) -> np.ndarray:
        """The physical tensor, with zeros as padding."""
        padded = np.zeros(self._padded_shape(), logical.dtype)
        padded[tuple(map(slice, self.ori_shape))] = logical
        split = padded.reshape([self._extent(place) for place in self._places])
        return split.transpose(np.argsort(self._places)).copy()

    def unpack(self, physical: np.ndarray) -> np.ndarray:
        padded = physical.transpose(self._places).reshape(self._padded_shape())
        return np.asarray(padded[tuple(map(slice, self.ori_shape))])

    def real(self) -> np.ndarray | None:
        """Which physical elements are not padding; None if there is no padding."""
        if self._padded_shape() == self.ori_shape:
            return None
        return self.pack(np.ones(self.ori_shape, bool))

    def padding_after(self, reduced: Shape) -> np.ndarray | None:
        """Which results are padding, with the `reduced` physical axes kept as ones."""
        if not self.blocks:
            return None
        shape = [1 if place in reduced else n for place, n in enumerate(self.shape)]
        padding, grid = np.zeros(shape, bool), np.indices(shape, sparse=True)
        for axis, block in self.blocks.items():
            outer, inner = self.physical_axes((axis,))
            if outer not in reduced or inner not in reduced:
                padding |= grid[outer] * block + grid[inner] >= self.ori_shape[axis]
        return padding

    def physical_axes(self, logical_axes: Shape) -> Shape:
        return tuple(place for place, owner in enumerate(self.owners) if owner in logical_axes)

    def _padded_shape(self) -> Shape:
        return tuple(n + -n % self.blocks.get(axis, 1) for axis, n in enumerate(self.ori_shape))

    def _extent(self, place: int) -> int:
        owner = self.owners[place]
        if owner is None:
            return 1
        block = self.blocks.get(owner, 1)
        return self._padded_shape()[owner] // block if self.owners.index(owner) == place else block


def is_permutation(first: str, second: str, rank: int) -> bool:
    return sorted(first) == sorted(second) and len(first) == rank


def permute(array: np.ndarray, source: str, target: str) -> np.ndarray:
    """Reorder the axes between two plain formats. ND has no order of its own."""
    if not is_permutation(source, target, array.ndim):
        return array
    return array.transpose([source.index(letter) for letter in target])
