"""Every initial value of the RWKV blocks, against the formulas of RWKV-LM, worked out a channel at a time.

They are in its RWKV-v7/train_temp/src/model.py and, as `x060`, RWKV-v5/src/model.py. In both, `generate_init_weight`
has the last word on the `.weight` entries.
"""

import functools

import jax
import numpy as np
import pytest

from jaxlin.layers import rwkv6, rwkv7

N, LAYERS = 8, 4


def shared(C, layer):
    norms = ["ln1", "ln2", "att.ln_x"] + ["ln0"] * (layer == 0)
    vectors = {f"{name}.weight": lambda n: 1 for name in norms} | {f"{name}.bias": lambda n: 0 for name in norms}
    vectors["att.ln_x.weight"] = lambda n: ((layer + 1) / LAYERS) ** 0.7
    gains = {"receptance": 1, "key": 0.1, "value": 1, "output": 0}
    return vectors, {f"att.{name}.weight": (gain, C, C) for name, gain in gains.items()}


def rwkv7s(C, layer):
    """Each vector's value at a channel, each orthogonal matrix's gain and shape, and each uniform one's shape."""
    (vectors, matrices), rising, falling = shared(C, layer), layer / (LAYERS - 1), 1 - layer / LAYERS

    def slope(n):
        return n / (C - 1) - 0.5

    def tooth(n):
        offset = 2 * (n % N) / (N - 1) - 1
        return offset * abs(offset)

    for name, power in zip("rwkvag", (0.2, 0.9, 0.7, 0.7, 0.9, 0.2), strict=True):
        vectors[f"att.x_{name}"] = lambda n, power=power: 1 - (n / C) ** (power * falling)
    vectors |= {
        "att.w0": lambda n: -6 + 6 * (n / (C - 1)) ** (1 + rising**0.3) + 0.5 + 2.5 * tooth(n),
        "att.a0": lambda n: -0.19 + 0.3 * tooth(n) + 0.4 * slope(n),
        "att.k_k": lambda n: 0.71 - 0.1 * slope(n),
        "att.k_a": lambda n: 1.02,
        "att.r_k": lambda n: -0.04,
        "ffn.x_k": lambda n: 1 - (n / C) ** (falling**4),
    }
    if layer:
        vectors["att.v0"] = lambda n: 0.73 - 0.4 * slope(n)
    for name, rank in rwkv7s_ranks(C).items():
        if layer or name != "v":
            gain = 0.1 * (rank / C) ** 0.5 if rank > C else 0.1
            matrices |= {f"att.{name}1": (0, C, rank), f"att.{name}2": (gain, rank, C)}
    return vectors, matrices | {"ffn.key.weight": (1, 4 * C, C), "ffn.value.weight": (0, C, 4 * C)}, {}


def rwkv7s_ranks(C):
    factors = {"w": 2.5, "a": 2.5, "v": 1.7, "g": 5}
    return {name: max(32, 32 * round(factor * C**0.5 / 32)) for name, factor in factors.items()}


def rwkv6s(C, layer):
    (vectors, matrices), rising, falling = shared(C, layer), layer / (LAYERS - 1), 1 - layer / LAYERS
    vectors |= {f"att.time_maa_{name}": lambda n: 1 - (n / C) ** falling for name in "xwk"}
    vectors |= {f"att.time_maa_{name}": lambda n: 1 - (n / C) ** (falling / 2) for name in "rg"}
    vectors |= {f"ffn.time_maa_{name}": lambda n: 1 - (n / C) ** (falling**3) for name in "kr"}
    vectors |= {
        "att.time_maa_v": lambda n: 1 - ((n / C) ** falling + 0.3 * rising),
        "att.time_decay": lambda n: -6 + 5 * (n / (C - 1)) ** (0.7 + 1.3 * rising),
        "att.time_faaaa": lambda n: rising * (1 - n / (C - 1)) + ((n + 1) % 3 - 1) / 10,
    }
    F = int(3.5 * C // 32 * 32)
    matrices |= {"att.gate.weight": (0.1, C, C), "att.time_maa_w1": (0, C, 5 * 32), "att.time_decay_w1": (0, C, 64)}
    matrices |= {"ffn.key.weight": (1, F, C), "ffn.value.weight": (0, C, F), "ffn.receptance.weight": (0, C, C)}
    return vectors, matrices, {"att.time_maa_w2": (5, 32, C), "att.time_decay_w2": (64, C)}


@pytest.mark.parametrize("layer", [0, 2])
@pytest.mark.parametrize(("module", "formulas"), [(rwkv7, rwkv7s), (rwkv6, rwkv6s)], ids=["rwkv7", "rwkv6"])
def test_every_value(module, formulas, layer):
    C = 24
    p, (vectors, orthogonal, uniform) = module.init(jax.random.key(0), C, layer, LAYERS, N), formulas(C, layer)
    p = jax.device_get(p)
    assert p.keys() == vectors.keys() | orthogonal.keys() | uniform.keys()
    for name, formula in vectors.items():
        np.testing.assert_allclose(p[name].ravel(), [formula(n) for n in range(C)], atol=1e-6, err_msg=name)
    for name, (gain, *shape) in orthogonal.items():
        assert p[name].shape == tuple(shape), name
        np.testing.assert_allclose(np.linalg.svdvals(p[name]), gain, rtol=5e-3, err_msg=name)
    for name, shape in uniform.items():
        assert p[name].shape == shape, name
        np.testing.assert_allclose(np.quantile(p[name], [0, 0.25, 1]), [-0.01, -0.005, 0.01], atol=1e-3, err_msg=name)
    drawn = [p[name].ravel()[0] / gain for name, (gain, *_) in orthogonal.items() if gain]
    assert len(set(np.round(drawn, 5))) == len(drawn)


def test_rwkv7s_ranks_at_a_real_width():
    p = jax.eval_shape(functools.partial(rwkv7.init, width=2560, layer=1, layers=2), jax.random.key(0))
    assert {name: len(p[f"att.{name}2"]) for name in "wavg"} == rwkv7s_ranks(2560)
