"""Loading what people download, and saving."""

import collections
import contextlib
import json
import os
import pickle
import re
import tracemalloc
import zipfile

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import tiny
import torch_files
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import both
from torch_files import View, tensor

from jaxlin import models
from jaxlin.models import files, pickles

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)


def official(kind="rwkv7"):
    """As RWKV-LM saves it: with vectors as [1, 1, C], and a value residual in block 0."""
    p = dict(tiny.parameters(kind))
    p |= {name.replace(".1.", ".0."): x for name, x in p.items() if re.search(r"\.1\.att\.v\d", name)}
    return {name: x[None, None] if x.ndim == 1 and "ln" not in name else x for name, x in p.items()}


def pth(path, entries, wrapper=None, **options):
    entries = collections.OrderedDict({name: tensor(x) if hasattr(x, "dtype") else x for name, x in entries.items()})
    return torch_files.save({wrapper: entries, "epoch": 3, 4: [1.5]} if wrapper else entries, path, **options)


def st_file(path, entries):
    safetensors.numpy.save_file({name: np.ascontiguousarray(x) for name, x in entries.items()}, path)
    return path


def shards(folder, entries):
    places = {name: f"model-0000{n % 2 + 1}-of-00002.safetensors" for n, name in enumerate(entries)}
    for file in set(places.values()):
        st_file(folder / file, {name: x for name, x in entries.items() if places[name] == file})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}), "utf-8-sig")
    return folder


def assert_holds(got, want):
    assert got.keys() == want.keys()
    for name, x in want.items():
        np.testing.assert_array_equal(got[name], x, err_msg=name, strict=True)


def renamed(prefix, entries):
    return {(prefix + name).replace("rwkv7.head", "head"): x for name, x in entries.items()}


WRITERS = {
    "pth": lambda folder, x: pth(folder / "model.pth", x),
    "trainer": lambda folder, x: pth(folder / "a.pth", renamed("_forward_module.", x), "state_dict", protocol=4).parent,
    "safetensors": lambda folder, x: st_file(folder / "model.st", x),
    "shards": lambda folder, x: shards(folder, renamed("rwkv7.", x)),
}


@both
@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.pairs
def test_every_kind_of_file(kind, writer, dtype, tmp_path):
    def cast(entries):
        return {name: x.astype(dtype) for name, x in (entries | tiny.tuning(kind)).items()}

    assert_holds(models.load(WRITERS[writer](tmp_path, cast(official(kind)))), cast(tiny.parameters(kind)))


def as_fla(p, stacked):
    """The attributes of fla's RWKV7ForCausalLM."""
    top = {"model.embeddings": "emb", "model.norm": "ln_out", "lm_head": "head"}
    within = {"pre_norm": "ln0", "attn_norm": "ln1", "ffn_norm": "ln2", "attn.g_norm": "att.ln_x"}
    within |= {f"attn.{name[0]}_proj": f"att.{name}" for name in ("receptance", "key", "value", "output")}
    within |= {"ffn.key": "ffn.key", "ffn.value": "ffn.value"}
    modules = top | {f"model.layers.{n}.{a}": f"blocks.{n}.{b}" for n in range(2) for a, b in within.items()}
    entries = {f"{a}.{x}": p[f"{b}.{x}"] for a, b in modules.items() for x in ("weight", "bias") if f"{b}.{x}" in p}
    for n in range(2):
        own, att = f"model.layers.{n}.attn.", f"blocks.{n}.att."
        entries |= {own + name: p[att + name] for name in ("k_k", "k_a", "r_k")}
        mixes = {f"{own}x_{x}": p[f"{att}x_{x}"][None, None] for x in "rwkvag"}
        entries |= {own + "x_x": np.stack([x.ravel() for x in mixes.values()])} if stacked else mixes
        entries[f"model.layers.{n}.ffn.x_k"] = p[f"blocks.{n}.ffn.x_k"]
        for x in "wagv"[: 3 + n]:
            parts = {"0.weight": "1", "2.weight": "2"} | ({} if x == "g" else {"2.bias": "0"})
            entries |= {f"{own}{x}_lora.lora.{a}": p[att + x + b].T for a, b in parts.items()}
    return entries


@pytest.mark.parametrize("stacked", [False, True])
def test_flas_names(stacked, tmp_path):
    assert_holds(models.load(shards(tmp_path, as_fla(tiny.parameters(), stacked))), tiny.parameters())


def test_a_tuned_state_alone_and_another_dtype(tmp_path):
    states = {name: x for name, x in tiny.tuning().items() if "time_state" in name}
    got = models.load(pth(tmp_path / "state.pth", states), dtype=jnp.bfloat16)
    assert_holds(got, {name: x.astype("bfloat16") for name, x in states.items()})
    with pytest.raises(ValueError, match="Join tuned parameters to their model"):
        models.apply(got, tiny.TOKENS)


@both
def test_saving_gives_the_official_file_and_survives_an_interruption(kind, tmp_path, monkeypatch):
    path, p = tmp_path / "new" / "model.safetensors", tiny.parameters(kind)
    models.save({name: np.asfortranarray(x) for name, x in p.items()}, path)
    assert_holds(safetensors.numpy.load_file(path), {name: official(kind)[name] for name in p})

    assert path.stat().st_mode == holding(b"")(tmp_path / "plain").stat().st_mode

    def interrupted(arrays, draft, metadata):
        draft.write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(safetensors.numpy, "save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        models.save(tiny.tuning(kind), path)
    assert_holds(models.load(path), p)
    assert list(path.parent.iterdir()) == [path]
    with pytest.raises(ValueError, match="must name a safetensors file"):
        models.save(p, tmp_path / "model.pth")


def test_loading_holds_at_most_one_copy(tmp_path):
    large = {f"blocks.{n}.att.time_state": np.ones((16, 64, 64), "float32") for n in range(16)}
    path = pth(tmp_path / "state.pth", large)
    tracemalloc.start()
    loaded = models.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.25 * sum(x.nbytes for x in loaded.values())


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def edited(path, change):
    path.write_bytes(change(path.read_bytes()))
    return path


def holding(data):
    return lambda path: (path.write_bytes(data), path)[1]


def with_entry(name, x, write=pth):
    return lambda path: write(path, {each: y for each, y in (official() | {name: x}).items() if y is not None})


def zipped(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model.pth", "weights")
    return path


def without_a_shard(path):
    next(shards(path.parent, official()).glob("*00002-of*")).unlink()
    return path.parent


ONE = np.ones(1, "float32")
BAD_FILES = {
    r"cut short.*zip": lambda path: edited(pth(path, official()), lambda data: data[:-100]),
    r"cut short.*header": lambda path: edited(st_file(path, official()), lambda data: data[:-1]),
    r"damaged.*CRC": lambda path: edited(
        pth(path, official()), lambda x: x.replace(official()["head.weight"][0].tobytes(), bytes(64))
    ),
    "Git LFS pointer": holding(b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 382\n"),
    "web page": holding(b"\n<!DOCTYPE html><html>"),
    "GGUF": holding(b"GGUF\x03\0\0\0"),
    "is empty": holding(b""),
    "neither a .pth nor": holding(b"Entry not found"),
    "before PyTorch 1.6": holding(pickle.dumps(0x1950A86A20F9469CFC6C, 2)),
    "need unpacking": zipped,
    "lacks model-00002-of-00002": without_a_shard,
    "Name one of them": lambda path: pth(path.with_name("a.pth"), {}) and pth(path.with_name("b.pth"), {}).parent,
    "size that the file cannot hold": with_entry("emb.weight", View(ONE, 0, (2**20, 2**20), (2**20, 1))),
    r"\(1048576, 16\), a size": with_entry("emb.weight", View(ONE, 0, (2**20, 16), (0, 0))),
    "no valid shape": with_entry("emb.weight", View(ONE, -1, (1,), (1,))),
    "emb.weight is a torch.CharStorage, and quantised": with_entry("emb.weight", np.ones(3, "int8")),
    "emb.weight is I8, and quantised": with_entry("emb.weight", np.ones(3, "int8"), st_file),
    "DeepEmbed": with_entry("blocks.0.ffn.s_emb.weight", ONE),
    "RWKV4 or RWKV5": with_entry("blocks.0.att.time_mix_k", ONE),
    "expected an RWKV7 or RWKV6 model": lambda path: st_file(path, {"wte.weight": ONE}),
    "lacks blocks.1.att.w0": with_entry("blocks.1.att.w0", None),
    r"head.weight must have shape \[V, H\*N\]": with_entry("head.weight", np.ones((23, 16), "float32")),
    "under two names": with_entry("rwkv7.emb.weight", ONE),
    r"\.mkdir, which was not run": with_entry("emb.weight", MakesAFolder()),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_with_its_cause(cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = BAD_FILES[cause](tmp_path / "download")
    with pytest.raises(ValueError, match=f"^{re.escape(str(path))}.*{cause}"):
        models.load(path)
    assert not (tmp_path / "made").exists()


def read_all(path):
    with contextlib.ExitStack() as opened:
        return {name: x.read() for name, x in files.tensors(path, opened).items()}


@st.composite
def views(draw):
    """A slice of a transpose of an array, as PyTorch stores it and as NumPy sees it."""
    shape = draw(st.lists(st.integers(1, 5), max_size=3))
    storage = np.arange(int(np.prod(shape))).astype(draw(st.sampled_from(["bfloat16", "float16", "float32"])))
    x = storage.reshape(shape).transpose(draw(st.permutations(range(len(shape)))))
    x = x[..., *(slice(draw(st.integers(0, n - 1)), None, draw(st.integers(1, 3))) for n in x.shape)]
    offset = (x.ctypes.data - storage.ctypes.data) // x.itemsize
    return View(storage, offset, x.shape, tuple(n // x.itemsize for n in x.strides)), x


@seeded
@given(st.dictionaries(st.text(max_size=5), views(), max_size=4), st.integers(2, 5))
def test_any_view_of_a_storage_is_read(tmp_path_factory, entries, protocol):
    path = tmp_path_factory.getbasetemp() / "views.pth"
    torch_files.save({name: view for name, (view, _) in entries.items()}, path, protocol)
    assert_holds(read_all(path), {name: x for name, (_, x) in entries.items()})


plain = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@seeded
@given(plain, st.integers(2, 5))
def test_plain_values_are_read_as_pickle_reads_them(value, protocol):
    assert pickles.read(pickle.dumps([value, value], protocol)) == [value, value]


@settings(seeded, max_examples=400)
@given(st.booleans(), st.lists(st.tuples(st.integers(0, 2**16), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_damaged_file_is_read_or_named(tmp_path_factory, in_the_pickle, changes):
    def damaged(data):
        data = bytearray(data)
        for place, byte in changes:
            data[place % len(data)] = byte
        return data

    path = pth(tmp_path_factory.getbasetemp() / "damaged.pth", {"a": np.ones((2, 3), "float32"), "b": ONE})
    if in_the_pickle:  # under a right checksum
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in members.items():
                archive.writestr(name, damaged(data) if name.endswith(".pkl") else data)
    else:
        edited(path, damaged)
    try:
        assert all(x.nbytes <= 24 for x in read_all(path).values())
    except ValueError as error:
        assert str(error).startswith(str(path))


@both
def test_files_that_pytorch_wrote(kind, tmp_path):
    """Optional: `uv run --with torch pytest tests/test_checkpoints.py`."""
    torch, path = pytest.importorskip("torch"), tmp_path / "model.pth"
    entries = {name: torch.tensor(x).bfloat16() for name, x in official(kind).items()}
    entries["emb.weight"], entries["head.weight"] = torch.stack(
        [entries["emb.weight"], entries["head.weight"]], -1
    ).unbind(-1)
    entries["ln_out.bias"] = torch.nn.Parameter(entries["ln_out.bias"])
    want = {name: x.astype("bfloat16") for name, x in tiny.parameters(kind).items()}
    state_dict = torch.nn.Module().state_dict()
    state_dict.update(entries)
    for value, protocol in (state_dict, 2), ({"state_dict": entries, "device": torch.device("cpu")}, 4):
        torch.save(value, path, pickle_protocol=protocol)
        assert_holds(models.load(path), want)
    ours = torch.load(pth(path, official(kind)), "cpu", weights_only=False)
    assert_holds({name: x.numpy() for name, x in ours.items()}, official(kind))
    for value, cause in (torch.ones(2).to(torch.float8_e4m3fn), "quantised"), (torch.nn.ReLU(), "was not run"):
        torch.save(entries | {"emb.weight": value}, path)
        with pytest.raises(ValueError, match=cause):
            models.load(path)
