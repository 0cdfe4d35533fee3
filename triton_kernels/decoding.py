"""One token through an RWKV7 block in eight launches. With few rows, a step's time is mostly the gaps between kernels.

The arrays are the block's parameters, by their names, and [rows, C]:

    x, change, v_first, att_token, recurrence, ffn_token, live  ->  the same, but for live

The block's input, and its result, is x + change: the next norm adds them in passing. The first block has no `change`
and no `v_first`. A row that is not `live` keeps its states.
"""

import triton
import triton.language as tl

from . import few_rows, formulas
from .decay import exp
from .few_rows import Product
from .plans import Arrays, Buffer, Launch, Plan, dtype_name, like
from .tiles import block_columns, load_all, load_matrix, store_matrix


@triton.jit
def _is_live(live_ptr: tl.tensor | None, row: tl.tensor) -> tl.tensor:
    return True if live_ptr is None else tl.load(live_ptr + row) != 0


@triton.jit
def norm_and_shift(
    x_ptrs: tl.tuple,  # to add up
    norm_ptrs: tl.tuple,
    mix_ptrs: tl.tuple,
    live_ptr: tl.tensor | None,
    token_ptr: tl.tensor,  # updated in place
    sum_ptr: tl.tensor,
    mixed_ptrs: tl.tuple,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, one, channels = tl.program_id(0), block_columns(0, 1, 1), block_columns(0, BLOCK, C)
    terms, previous = load_all(x_ptrs, row, one, channels), load_matrix(token_ptr, row, one, channels)
    norm, mixes = load_all(norm_ptrs, 0, one, channels), load_all(mix_ptrs, 0, one, channels)
    x = terms[0] + terms[1] if len(terms) > 1 else terms[0]
    (y,) = formulas.layer_norm((x,), norm, channels)
    store_matrix(sum_ptr, row, one, channels, x)
    for n in tl.static_range(len(mixes)):
        store_matrix(mixed_ptrs[n], row, one, channels, y + (previous - y) * mixes[n])
    tl.debug_barrier()  # warps that hold the same channels have all read the token
    store_matrix(token_ptr, row, one, channels, tl.where(_is_live(live_ptr, row), y, previous))


@triton.jit
def rwkv7_heads(
    array_ptrs: tl.tuple,  # those of `formulas.operands`, then g
    parameter_ptrs: tl.tuple,  # those of `formulas.operands`, then those of `formulas.readout`
    live_ptr: tl.tensor | None,
    state_ptr: tl.tensor,  # updated in place
    y_ptr: tl.tensor,
    H: tl.constexpr,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """All of the time mix that lies between its matrix products, for one head of one row."""
    head, one, channels = tl.program_id(0), block_columns(0, 1, 1), block_columns(0, BLOCK, N)
    S, arrays = load_matrix(state_ptr, head, channels, channels), load_all(array_ptrs, head, one, channels)
    parameters, r, g = load_all(parameter_ptrs, head % H, one, channels), arrays[0], arrays[7]
    log_w, k, v, a, b, bonus = formulas.operands(arrays[:7], parameters[:6], channels)
    stepped = exp(log_w).T * S + k.T * v + b.T * tl.sum(a.T * S, 0, keep_dims=True)
    (y,) = formulas.readout((tl.sum(r.T * stepped, 0, keep_dims=True), g, bonus), parameters[6:], channels)
    store_matrix(state_ptr, head, channels, channels, tl.where(_is_live(live_ptr, head // H), stepped, S))
    store_matrix(y_ptr, head, one, channels, y)


def plan(arrays: Arrays) -> Plan:
    x, (rows, H, N, _) = arrays["x"], arrays["recurrence"].shape
    pairs: dict[str, few_rows.Activation] = {"w": "tanh", "a": None, "g": "sigmoid"}
    pairs |= {"v": None} if "att.v0" in arrays else {}
    # The first block mixes v with itself, so any gate will do.
    v, zv, v0 = ("v", "zv", "att.v0") if "v" in pairs else ("v_first", "za", "att.a0")

    def products(*each: Product) -> Plan:
        shapes = {product.matrix: arrays[product.matrix].shape for product in each}
        return few_rows.plan(list(each), shapes, rows, dtype_name(x))

    def shift(norm: str, token: str, mixes: dict[str, str]) -> Launch:
        reads = {"x_ptrs": ("x", "change"), "norm_ptrs": (f"{norm}.weight", f"{norm}.bias"), "live_ptr": "live"}
        writes = {"token_ptr": Buffer(token, x.shape, "float32", token), "sum_ptr": like("x", x)}
        block = triton.next_power_of_2(H * N)
        reads, mixed = reads | {"mix_ptrs": tuple(mixes.values())}, {"mixed_ptrs": tuple(like(y, x) for y in mixes)}
        scalars = {"C": H * N, "BLOCK": block}
        return Launch(norm_and_shift, (rows,), reads, writes | mixed, scalars, min(max(block // 256, 1), 16))

    parameters = "att.a0", v0, "att.w0", "att.k_k", "att.k_a", "att.r_k", "att.ln_x.weight", "att.ln_x.bias"
    reads = {
        "array_ptrs": ("r", "k", v, "v_first", "za", zv, "zw", "zg"),
        "parameter_ptrs": parameters,
        "live_ptr": "live",
    }
    writes = {"state_ptr": Buffer("recurrence", (rows, H, N, N), "float32", "recurrence"), "y_ptr": like("y", x)}
    block = triton.next_power_of_2(N)
    return [
        shift("ln1", "att_token", {f"x{name}": f"att.x_{name}" for name in "rwkvag"}),
        *products(
            *(Product(f"low {name}", f"x{name}", f"att.{name}1", activation) for name, activation in pairs.items()),
            Product("r", "xr", "att.receptance.weight"),
            Product("k", "xk", "att.key.weight"),
            Product(v, "xv", "att.value.weight"),
        ),
        *products(*(Product(f"z{name}", f"low {name}", f"att.{name}2") for name in pairs)),
        Launch(rwkv7_heads, (rows * H,), reads, writes, {"H": H, "N": N, "BLOCK": block}, 4 if block <= 64 else 16),
        *products(Product("change", "y", "att.output.weight")),
        shift("ln2", "ffn_token", {"xk": "ffn.x_k"}),
        *products(Product("hidden", "xk", "ffn.key.weight", "squared relu")),
        *products(Product("change", "hidden", "ffn.value.weight")),
    ]
