"""Generating tokens."""

import functools
import itertools

import jax
import numpy as np
import pytest
import tiny
from blocks import by_path, noise
from harness import assert_close, error, only, sized
from tiny import EXACT

from jaxlin import models
from jaxlin.models import sampling

PROMPTS, STEPS = [[3, 1, 4, 1, 5], [9], [2, 6]], 4
KEY = jax.random.key(0)


@functools.cache
def model(kind="rwkv7"):
    """With tuned states, and norms that let the tokens decide."""
    p = {name: 1 + x if ".ln" in "." + name and "weight" in name else x for name, x in tiny.parameters(kind).items()}
    return p | {name: x for name, x in tiny.tuning(kind).items() if "time_state" in name}


def generate(*arguments, kind="rwkv7", **options):
    with jax.default_matmul_precision("highest"):
        return models.generate(model(kind), *arguments, **{"temperature": 0} | EXACT | options)


def read(texts, kind="rwkv7"):
    """The logits and the state from one call on whole texts."""
    tokens = np.array([[*text, *[-1] * (16 - len(text))] for text in texts])
    with jax.default_matmul_precision("highest"):
        return models.apply(model(kind), tokens, mask=tokens >= 0, **EXACT)


@pytest.mark.parametrize("kind", ["rwkv7", pytest.param("rwkv6", marks=pytest.mark.exhaustive)])
def test_ragged_prompts_get_their_likeliest_tokens_and_go_on_from_the_state(kind):
    first, state = generate(PROMPTS, STEPS, kind=kind)
    second, state = generate(None, STEPS, kind=kind, state=state)
    texts = [prompt + row for prompt, row in zip(PROMPTS, np.hstack([first, second]).tolist(), strict=True)]
    logits, want = read(texts, kind)
    for prompt, text, likeliest in zip(PROMPTS, texts, np.argmax(logits, -1).tolist(), strict=True):
        assert text[len(prompt) :] == likeliest[len(prompt) - 1 : len(text) - 1]
    assert len({token for text in texts for token in text[-2 * STEPS :]}) > 2
    assert_close(by_path(state), by_path(want), "float32")


@pytest.mark.parametrize(
    ("rows", "dtype"),
    only(itertools.product([1, 3, 33, 65], ["float32", "bfloat16"]), lambda *x: x in [(1, "float32"), (3, "bfloat16")]),
)
def test_fused_steps_equal_the_blocks(kernels, rows, dtype):
    """Channels, ranks and rows fill no block of the kernels. Rows stop at different steps."""
    width, head_size, hidden = sized((24, 12, 70), (2112, 48, 6200))
    sizes = {"vocabulary": 5, "width": width, "layers": 2, "head_size": head_size, "hidden": hidden}
    shapes = jax.eval_shape(lambda: models.init(KEY, "rwkv7", **sizes, ranks={"w": 3, "a": 20, "v": 5, "g": 136}))
    scales = {name: 0.4 if x.ndim == 1 else max(x.shape) ** -0.5 for name, x in shapes.items()}
    p = {name: scales[name] * noise(*x.shape, seed=n) for n, (name, x) in enumerate(shapes.items())}
    empty = jax.eval_shape(models.initial_state, p, np.zeros((rows, 1), "int32"))
    options = {"state": jax.tree.map(lambda x: noise(*x.shape), empty), "stop": 3, "key": KEY, "temperature": 1e9}
    with jax.default_matmul_precision("highest"):
        got = models.generate(p, None, 3, **options, dtype=dtype, implementation=kernels)
        want = models.generate(p, None, 3, **options, **EXACT)
    assert got[0].tolist() == want[0].tolist()
    errors = {name: error(x, by_path(want[1])[name]) for name, x in by_path(got[1]).items()}
    assert max(errors.values()) < {"float32": 2e-5, "bfloat16": 0.02}[dtype], errors


@pytest.mark.exhaustive
def test_decoding_on_the_kernels_under_vmap(kernels, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    got = jax.vmap(lambda prompt: generate(prompt, STEPS, implementation=kernels))(tiny.TOKENS)
    want = generate(tiny.TOKENS, STEPS)
    assert got[0].tolist() == want[0].tolist()
    assert_close(by_path(got[1]), by_path(want[1]), "float32")


def test_each_row_stops_on_its_own_and_can_take_another_turn():
    free = generate(PROMPTS, STEPS)[0].tolist()
    stop = [free[0][1], 99]
    ends = [row.index(stop[0]) + 1 if stop[0] in row else STEPS for row in free]
    tokens, state = generate(PROMPTS, STEPS, stop=stop)
    assert min(ends) < max(ends)
    assert tokens.tolist() == [row[:n] + row[n - 1 : n] * (STEPS - n) for row, n in zip(free, ends, strict=True)]

    turns = [[7], [], [8, 9]]
    texts = [prompt + row[:n] + turn for prompt, row, n, turn in zip(PROMPTS, free, ends, turns, strict=True)]
    assert generate(turns, STEPS, state=state)[0].tolist() == generate(texts, STEPS)[0].tolist()


def test_tokens_are_drawn_from_the_tempered_nucleus():
    shares, rows = np.array([0.1, 0.4, 0.05, 0.3, 0.15]), 20_000
    settings = {
        (1, 1): shares,
        (0.5, 1): shares**2,
        (1, 0.8): shares * (shares > 0.12),
        (1, 0.6): shares * (shares > 0.2),
    }
    settings |= dict.fromkeys([(0, 1), (1, 0), (1e-30, 0.5)], shares == 0.4)
    temperature, top_p = np.float32(list(settings)).T[..., None].repeat(rows, -1)
    logits = np.broadcast_to(np.log(shares, dtype="float32"), (len(settings), rows, 5))
    drawn = np.array(jax.jit(sampling.draw)(logits, sampling.Sampler(KEY, temperature, top_p), 0))
    for tokens, want in zip(drawn, settings.values(), strict=True):
        got = np.bincount(tokens, minlength=5) / rows
        np.testing.assert_allclose(got, want / want.sum(), atol=0.015)
        assert not got[want == 0].any()


@pytest.mark.exhaustive
def test_sampling_under_jit_draws_anew_for_each_row_and_step():
    sample = jax.jit(lambda key, heat: generate(np.ones((3, 1), "int32"), 20, key=key, temperature=heat, top_p=0.99)[0])
    first, again, other = (sample(jax.random.key(seed), 100.0).tolist() for seed in (0, 0, 1))
    assert first == again != other
    assert first[0] != first[1]
    assert len(set(first[0])) > 8


@pytest.mark.exhaustive
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("rows", [None, "data"])
def test_a_sharded_model(rows):
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    rule = models.sharded(mesh, fsdp="data", tensor="model")
    p = {name: jax.device_put(x, rule(name, x.shape)) for name, x in model().items()}
    prompts, options = (
        jax.device_put(tiny.TOKENS, jax.NamedSharding(mesh, jax.P(rows))),
        {"key": KEY, "top_p": 0.9, "stop": 3},
    )
    got, _ = models.generate(p, prompts, STEPS, **options, **EXACT)
    assert got.tolist() == generate(tiny.TOKENS, STEPS, temperature=1, **options)[0].tolist()


@pytest.mark.exhaustive
def test_packed_prefill_then_decoding():
    _, state = models.apply(model(), sum(PROMPTS, []), cu_seqlens=np.array([0, 5, 6, 8]), **EXACT)  # noqa: RUF017
    assert generate(None, STEPS, state=state)[0].tolist() == generate(PROMPTS, STEPS)[0].tolist()


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (None, {}, "expected prompts, or a state"),
        ([[1], []], {}, "one is empty"),
        ("Hello", {}, "Encode text"),
        (["Hello"], {}, "Encode text"),
        ([[1], [24]], {}, "must be from 0 to 23"),
        ([1], {"mask": np.ones(1, bool)}, "Lists need no padding"),
        ([1], {"temperature": 1}, "sampling needs a key"),
        ([1], {"temperature": -1}, "expected temperature >= 0"),
        ([1], {"top_p": 90}, "top_p from 0 to 1"),
        ([1], {"stop": "\n"}, "stop must be a token"),
        ([1], {"steps": -1}, "steps must be an int"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_errors(prompts, options, message):
    with pytest.raises((TypeError, ValueError), match=f"models.generate: .*{message}"):
        generate(prompts, **{"steps": 1} | options)
