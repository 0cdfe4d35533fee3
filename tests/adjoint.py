"""The float64 scan and its gradients in NumPy, which spares most tests a compilation. test_reference.py checks it."""

import numpy as np

MOST_ELEMENTS = 2**23  # of all tokens' states


def suits(arrays, options):
    small = 0 < arrays["k"].size * arrays["v"].shape[-1] <= MOST_ELEMENTS
    plain = options.keys() <= {"resets", "mask"} and "scale" not in arrays
    return small and plain and ("q" not in arrays or "log_gamma" in arrays)


def _summed_to(x, like):
    x = x.sum(tuple(range(x.ndim - like.ndim)))
    return x.sum(tuple(axis for axis, size in enumerate(like.shape) if size == 1), keepdims=True)


@np.errstate(all="ignore")
def run(arrays, seeds, resets=False, mask=True):
    """As `harness.run`. Inside, time comes first, and each head's vectors are columns."""
    (*tokens, H, K), V = arrays["k"].shape, arrays["v"].shape[-1]
    query, scale = ("q", K**-0.5) if "q" in arrays else ("r", 1)
    decay = "log_w" if "log_w" in arrays else "log_gamma"
    kept, ends = (np.moveaxis(np.broadcast_to(x, tokens), -1, 0)[..., None, None, None] for x in (mask, resets))

    def columns(x, width=K):
        x = np.broadcast_to(np.float64(0 if x is None else x), (*tokens, H, width))
        return np.where(kept, np.moveaxis(x, -3, 0)[..., None], 0)

    r, k, a, b, u = (columns(arrays.get(name)) for name in (query, "k", "a", "b", "u"))
    w = np.exp(columns(arrays[decay] if decay == "log_w" else arrays[decay][:, None]))
    v, dout, ends = columns(arrays["v"], V), scale * columns(seeds[0], V), ends & kept
    before, after, dafter = np.empty((3, *k.shape[:-1], V))
    S = np.broadcast_to(arrays.get("initial_state", 0.0), before.shape[1:])
    for t in range(len(k)):
        before[t] = S = np.where(ends[t], 0, S)
        after[t] = S = w[t] * S + b[t] * (a[t].mT @ S) + k[t] * v[t].mT

    # RWKV6 reads the state before a token, and its bonus. The others read the state after it.
    early, dS = "u" in arrays, np.broadcast_to(np.float64(0 if seeds[1] is None else seeds[1]), S.shape)
    for t in reversed(range(len(k))):
        read = r[t] * dout[t].mT
        dafter[t] = dS = dS if early else dS + read
        dS = np.where(ends[t], 0, w[t] * dS + a[t] * (b[t].mT @ dS) + (read if early else 0))

    seen, bonus, dbonus = before if early else after, (r * u).mT @ k, dout.mT @ v
    found = {
        "out": scale * (seen.mT @ r + bonus * v),
        f"d{query}": seen @ dout + dbonus * u * k,
        "dk": dafter @ v + dbonus * u * r,
        "dv": dafter.mT @ k + bonus * dout,
        f"d{decay}": w * (dafter * before).sum(-1, keepdims=True),
        "da": before @ (dafter.mT @ b),
        "db": dafter @ (before.mT @ a),
        "du": dbonus * r * k,
    }
    found = {name: np.moveaxis(np.where(kept, x, 0)[..., 0], 0, -3) for name, x in found.items()}
    found |= {"dinitial_state": dS, "dlog_gamma": found[f"d{decay}"].sum(-1)}
    return {"out": found["out"], "state": S} | {
        f"d{name}": _summed_to(found[f"d{name}"], x) for name, x in arrays.items()
    }
