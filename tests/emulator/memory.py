"""Global memory with its bounds, and shared memory with the rules that order its accesses."""

import numpy as np

WARP = np.arange(128) // 32


class Global:
    def __init__(self, arrays):
        sizes = [x.nbytes + -x.nbytes % 256 + 256 for x in arrays]
        self.starts = np.cumsum([256, *sizes])[:-1]
        self.ends = self.starts + [x.nbytes for x in arrays]
        self.bytes = np.zeros(256 + sum(sizes), np.uint8)
        self.forms = {}  # of the descriptors
        self.arrays = [
            self.bytes[start:end].view(x.dtype).reshape(x.shape)
            for x, start, end in zip(arrays, self.starts, self.ends, strict=True)
        ]
        for copy, x in zip(self.arrays, arrays, strict=True):
            copy[...] = x

    def check(self, addresses):
        n = np.searchsorted(self.starts, addresses, "right") - 1
        assert ((n >= 0) & (addresses < self.ends[n])).all(), "out of bounds"

    def block(self, n, coordinates):
        """What lies within array n of a descriptor's block, as bytes. The coordinates start from the last axis."""
        x, (sizes, strides, block, _), at = self.arrays[n], self.forms[n], [int(each) for each in coordinates[::-1]]
        assert min(at) >= 0
        left, tokens = np.subtract(sizes, at).clip(0), block.index(64)
        shape = min(left[tokens], 64) * left.all(), min(left[-1] * x.itemsize, 128)
        first = sum(a * b for a, b in zip(at, strides, strict=True)) * x.itemsize % 2**64 * bool(shape[0])
        return np.ndarray(shape, np.uint8, x.reshape(-1).view(np.uint8), first, (strides[tokens] * x.itemsize, 1))


def swizzled(addresses):
    return addresses ^ (addresses >> 7 & 7) << 4


class Shared:
    """Accesses are noted for each two bytes. The threads' are a set of warps since the last barrier."""

    def __init__(self):
        self.bytes = np.full(228 * 1024, 0xFF, np.uint8)  # NaN
        self.halves = self.bytes.view(np.uint16)
        self.readers, self.writers = np.zeros((2, len(self.halves)), np.uint8)
        self.unfenced = np.zeros(len(self.halves), np.uint8)  # 2 once written, 1 after a fence, 0 after a barrier too
        self.reading, self.filling = np.zeros((2, len(self.halves)), np.int8)  # by wgmma or TMA, in the background
        self.released = []

    def access(self, places, warps, writes):
        """By threads."""
        own = np.broadcast_to((1 << warps).astype(np.uint8), places.shape)
        assert not self.filling[places].any(), "TMA is still filling this"
        if writes:
            assert not self.reading[places].any(), "wgmma or TMA is still reading this"
            assert not (self.readers[places] & ~own).any(), "another warp read this since the last barrier"
            self.unfenced[places] = 2
        assert not (self.writers[places] & ~own).any(), "another warp wrote this since the last barrier"
        np.bitwise_or.at(self.writers if writes else self.readers, places, own)

    def start_reading(self, places):
        assert not self.filling[places].any(), "TMA is still filling this"
        assert not self.unfenced[places].any(), "this was written without a fence and a barrier after"
        self.reading[places] += 1
        return places

    def start_filling(self, places):
        busy = self.reading[places] | self.filling[places] | self.readers[places] | self.writers[places]
        assert not busy.any(), "TMA would overwrite what is in use"
        self.filling[places], self.unfenced[places] = 1, 0
        return places

    def fence(self):
        np.minimum(self.unfenced, 1, out=self.unfenced)

    def barrier(self):
        self.readers[:], self.writers[:] = 0, 0
        self.unfenced &= 2
        while self.released:  # one warp's wait counts for the others only now
            self.reading[self.released.pop()] -= 1
