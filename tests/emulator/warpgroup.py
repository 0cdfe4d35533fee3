"""One program: 128 threads in lockstep, each instruction on all of them at once."""

import functools
import re

import numpy as np

from emulator.arithmetic import DTYPES, decode, floats
from emulator.memory import WARP, Shared, swizzled

THREAD = np.arange(128)
LANE, ALL = THREAD % 32, np.ones(128, bool)
FIRST_SHARED_BYTE = 1024
# Where each thread's registers lie in a matrix of the tensor cores: [register, thread], and for pairs [..., 2].
_n, _row, _column = np.arange(32)[:, None], 16 * WARP + LANE // 4, 2 * (LANE % 4)
TOTAL = _row + 8 * (_n >> 1 & 1), 8 * (_n >> 2) + _column + (_n & 1)
LEFT = (_row + 8 * (_n[:4] & 1))[..., None], (8 * (_n[:4] >> 1) + _column)[..., None] + np.arange(2)
RIGHT = WARP[:, None], (8 * _n[:2] + _column)[..., None] + np.arange(2), (LANE // 4)[:, None]


class Program:
    """PTX as a list of (predicate, name, suffixes, operands). A label's name carries its scope."""

    def __init__(self, ptx):
        body = re.sub(
            r"//.*|\.(loc|file)\s.*", "", ptx[ptx.index("\n{", ptx.index(".entry")) :].partition(".section")[0]
        )
        self.instructions, self.labels, scopes = [], {}, []
        for m in re.finditer(r"([{}])|([\w$]+):(?!:)|(?:@(\S+)\s+)?([.\w][\w.:]*)\s*([^;]*);", body):
            if m[1]:
                scopes = [*scopes, m.start()] if m[1] == "{" else scopes[:-1]
            elif m[2]:
                self.labels[m[2], scopes[-1]] = len(self.instructions)
            elif not m[4].startswith("."):
                name, *suffixes = m[4].split(".")
                operands = [_operand(x) for x in re.findall(r"\[.*?\]|\{.*?\}|[^,\s]+", m[5], re.DOTALL)]
                if name == "bra":
                    operands = [(operands[0], scopes[0] if "$" in operands[0] else scopes[-1])]
                self.instructions.append((m[3], name, tuple(suffixes), operands))


def _operand(text):
    return re.findall(r"[-\w%.$]+", text) if text[0] in "[{" or "|" in text else text


@functools.cache
def _immediate(text, dtype):
    value = int(text[2:], 16) if text.startswith("0f") else int(text.rstrip("U"), 0)
    return (
        np.full(128, value % 2**64, np.uint64).astype(bool if dtype.kind == "b" else f"u{dtype.itemsize}").view(dtype)
    )


_decoded = functools.cache(decode)


class Warpgroup:
    def __init__(self, program, memory, parameters, place, grid):
        self.program, self.memory, self.parameters, self.shared = program, memory, parameters, Shared()
        given = {"%tid.x": THREAD, "global_smem": FIRST_SHARED_BYTE}
        for axis, n, size in zip("xyz", place, grid, strict=True):
            given |= {f"%ctaid.{axis}": n, f"%nctaid.{axis}": size}
        self.registers = {name: np.broadcast_to(np.uint32(x), 128) for name, x in given.items()}
        self.registers["stash"] = (1024 * THREAD).astype(np.uint64)
        self.local = np.full(128 * 1024, 0xFF, np.uint8)
        self.groups, self.barriers = {"wgmma": [[]], "cp": [[]]}, {}

    def run(self):
        """Threads that branch ahead wait there for the others."""
        instructions, at, running, waiting = self.program.instructions, 0, ALL, {}
        while instructions[at][1] != "ret" or instructions[at][0]:
            if at in waiting:
                running = running | waiting.pop(at)
                running = ALL if running.all() else running
            predicate, name, suffixes, operands = instructions[at]
            self.active, at = running, at + 1
            if predicate:
                self.active = running & (self.registers[predicate.lstrip("!")] ^ (predicate[0] == "!"))
                if not self.active.any():
                    continue
            if name == "bra":
                target = self.program.labels[operands[0]]
                waiting[target], running = waiting.get(target, False) | self.active, running & ~self.active
                at = at if running.any() else min(waiting)
                continue
            try:
                getattr(self, f"_{name}", functools.partial(self._compute, name))(suffixes, *operands)
            except AssertionError as error:
                raise AssertionError(f"{error}: instruction {at - 1}, {instructions[at - 1]}") from None

    def get(self, name, kind="u32"):
        if name in self.registers:
            return self.registers[name].view(DTYPES[kind])
        if "_param_" in name:
            name = str(self.parameters[int(name.rpartition("_")[2])])
        return _immediate("0" if name[0] == "%" else name, DTYPES[kind])  # LLVM leaves a register unset if unused

    def set(self, name, x):
        if self.active is not ALL and name in self.registers and self.registers[name].itemsize == x.itemsize:
            x = np.where(self.active, x, self.registers[name].view(x.dtype))
        self.registers[name] = x

    def _compute(self, name, suffixes, result, *operands):
        if name == "mov" and isinstance(operands[0], list):
            parts = [self.get(x, f"u{int(suffixes[0][1:]) // len(operands[0])}") for x in operands[0]]
            return self.set(result, np.stack(parts, -1).view(DTYPES[suffixes[0]])[:, 0])
        function, kinds = _decoded(name, *suffixes)
        found = function(*map(self.get, operands, kinds))
        if name == "mov" and isinstance(result, list):
            found = np.array(found)[:, None].view(f"u{found.itemsize // len(result)}").T
        for each, x in zip(result, found, strict=True) if isinstance(result, list) else [(result, found)]:
            self.set(each, x)

    def _trap(self, _):
        raise AssertionError("trap")

    # Memory.

    def address(self, operand, kind="u32"):
        return self.get(operand[0], kind).astype(np.int64) + sum(map(int, operand[1:]))

    def places(self, suffixes, operand, count, writes):
        """An array of the instruction's type, and the active threads' indices into it."""
        space, dtype = re.search("global|shared|local", str(suffixes))[0], DTYPES[suffixes[-1]]
        first = self.address(operand, "u32" if space == "shared" else "u64")[self.active, None]
        if space == "global":
            self.memory.check(first + count * dtype.itemsize - 1)
        elif space == "shared":
            self.shared.access(first // 2 + np.arange(count * dtype.itemsize // 2), WARP[self.active, None], writes)
        memory = {"global": self.memory.bytes, "shared": self.shared.bytes, "local": self.local}[space]
        return memory.view(dtype), first // dtype.itemsize + np.arange(count)

    def _ld(self, suffixes, results, source):
        if "param" in suffixes:
            return self.set(results, self.get(source[0], suffixes[-1]))
        results = results if isinstance(results, list) else [results]
        memory, places = self.places(suffixes, source, len(results), False)
        found = np.zeros((len(results), 128), memory.dtype)
        found[:, self.active] = memory[places].T
        for name, x in zip(results, found, strict=True):
            self.set(name, x)

    def _st(self, suffixes, target, values):
        values = values if isinstance(values, list) else [values]
        memory, places = self.places(suffixes, target, len(values), True)
        memory[places] = np.stack([self.get(x, suffixes[-1]) for x in values], -1)[self.active]

    def _red(self, suffixes, target, value):
        np.add.at(*self.places(suffixes, target, 1, True), self.get(value)[self.active, None])

    def _atom(self, suffixes, result, target, value):
        self._ld(suffixes, result, target)
        self._red(suffixes, target, value)

    def matrices(self, suffixes, operand, writes):
        """Where in shared memory each thread's four pairs lie."""
        rows = (self.address(operand) // 2).reshape(4, 4, 8, 1) + np.arange(8)
        self.shared.access(rows, np.arange(4)[:, None, None, None], writes)
        return (rows.mT if "trans" in suffixes else rows).swapaxes(0, 1).reshape(4, 128, 2)

    def _ldmatrix(self, suffixes, results, source):
        for name, x in zip(results, self.shared.halves[self.matrices(suffixes, source, False)], strict=True):
            self.set(name, np.ascontiguousarray(x).view(np.uint32)[:, 0])

    def _stmatrix(self, suffixes, target, values):
        pairs = np.stack([self.get(x) for x in values])[..., None].view(np.uint16)
        self.shared.halves[self.matrices(suffixes, target, True)] = pairs

    def finish(self, kind, pending):
        while len(self.groups[kind]) > 1 + int(pending):
            self.shared.released += self.groups[kind].pop(0)

    def _cp(self, suffixes, *operands):
        if "commit_group" in suffixes:
            self.groups["cp"].append([])
        elif "wait_group" in suffixes:
            self.finish("cp", *operands)
        elif "prefetch" not in suffixes:
            (thread,), loads = np.flatnonzero(self.active), len(operands) == 3
            tile, (array, *coordinates) = operands[:2] if loads else operands[::-1]
            block = self.memory.block(self.get(array, "s64")[thread], [self.get(x, "s32")[thread] for x in coordinates])
            places = swizzled(self.address(tile)[thread] + np.arange(8192).reshape(64, 128))
            if loads:
                self.barriers[self.address(operands[2])[thread]]["loads"].append(
                    self.shared.start_filling(places[:, ::2] // 2)
                )
                self.shared.bytes[places] = np.pad(
                    block, [(0, n - m) for n, m in zip(places.shape, block.shape, strict=True)]
                )
            else:
                self.groups["cp"][-1].append(self.shared.start_reading(places[:, ::2] // 2))
                dtype = self.memory.arrays[self.get(array, "s64")[thread]].dtype
                tile = self.shared.bytes[places[: len(block), : block.shape[1]]].view(dtype)
                block.view(dtype)[...] = block.view(dtype) + tile if "add" in suffixes else tile

    def _mbarrier(self, suffixes, *operands):
        place = self.address(next(x for x in operands if isinstance(x, list)))[self.active][0]
        if "init" in suffixes:
            self.barriers[place] = {"count": int(operands[1]), "arrived": 0, "loads": []}
        elif "arrive" in suffixes:
            self.barriers[place]["arrived"] += 1
        else:
            barrier = self.barriers[place]
            assert barrier["arrived"] // barrier["count"] % 2 != self.get(operands[2])[0], "this would wait for ever"
            while barrier["loads"] and barrier["arrived"] % barrier["count"] == 0:
                self.shared.filling[barrier["loads"].pop()] = 0
            self.set(operands[0], ALL)

    def _fence(self, _):
        self.shared.fence()

    def _nanosleep(self, *_):
        raise AssertionError("this would wait for ever")

    # Across threads.

    def _bar(self, suffixes, *operands):
        assert self.active.all(), "some threads miss a barrier"
        self.shared.barrier()
        if "red" in suffixes:
            self.set(operands[0], ALL & self.get(operands[2], "pred").any())

    def _shfl(self, suffixes, result, value, lane, *_):
        lane = self.get(lane, "s32")
        self.set(result, self.get(value)[THREAD ^ lane if "bfly" in suffixes else 32 * WARP + lane])

    def _vote(self, _, result, value, __):
        self.set(result, self.get(value, "pred").reshape(4, 32).any(1)[WARP])

    def _elect(self, _, results, __):
        self.set(results[1], LANE == 0)

    def _movmatrix(self, _, result, value):
        transposed = np.ascontiguousarray(np.array(self.get(value)).view(np.uint16).reshape(4, 8, 8).mT)
        self.set(result, transposed.view(np.uint32).ravel())

    # The tensor cores.

    def matrix(self, registers, places, shape, form="bf16"):
        x = np.empty(shape, np.float32)
        x[places] = floats(np.stack([self.get(name) for name in registers]), form)
        return x

    def accumulate(self, results, product, totals):
        found = product[TOTAL[0][: len(results)], TOTAL[1][: len(results)]]
        for name, x, total in zip(results, found, totals, strict=True):
            self.set(name, x + self.get(total, "f32"))

    def _mma(self, suffixes, results, x, y, totals):
        x, y = self.matrix(x, LEFT, (64, 16), suffixes[-2]), self.matrix(y, RIGHT, (4, 16, 8), suffixes[-2])
        self.accumulate(results, (x.reshape(4, 16, 16) @ y).reshape(64, 8), totals)

    def described(self, descriptor, transposed):
        """[64, 16]"""
        first, (wide, narrow) = (
            int(self.get(descriptor, "u64")[0] & 0x3FFF) * 16,
            (2, 128) if int(transposed) else (128, 2),
        )
        places = swizzled(first + wide * np.arange(64)[:, None] + narrow * np.arange(16)) // 2
        self.groups["wgmma"][-1].append(self.shared.start_reading(places))
        return self.shared.halves[places].view(DTYPES["bf16"]).astype(np.float32)

    def _wgmma(self, suffixes, *operands):
        if "commit_group" in suffixes:
            self.groups["wgmma"].append([])
        elif "wait_group" in suffixes:
            self.finish("wgmma", *operands)
        elif "mma_async" in suffixes:
            results, x, y, accumulates = operands[:4]
            x = self.matrix(x, LEFT, (64, 16)) if isinstance(x, list) else self.described(x, operands[-2])
            self.accumulate(results, x @ self.described(y, operands[-1]).T, results if int(accumulates) else ["0"] * 32)
