"""The examples, the notebooks and the manual's code run as written."""

import doctest
import importlib
import json
import re
import runpy
import tempfile
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch_files
from harness import ARGUMENTS, TOLERANCE, only, sized

import jaxlin
from benchmarks import report
from examples import generate, link, train
from jaxlin import models

pytestmark = pytest.mark.usefixtures("short_chunks")
ROOT = Path(__file__).parent.parent


def documented(page):
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)), names)
    return names


@pytest.fixture
def quick_default(monkeypatch):
    """Whole models compile sooner on the scan. A GPU keeps its kernels."""
    if jaxlin.default_implementation() == "xla":
        monkeypatch.setattr(jaxlin.device, "default_implementation", lambda: "reference")


@pytest.fixture
def notebook(monkeypatch, quick_default):
    """Runs a notebook, less its installation, with other sizes. Returns its variables."""

    def run(name, **sizes):
        names = {}
        for cell in json.loads((ROOT / f"examples/{name}.ipynb").read_text())["cells"]:
            tags = cell["metadata"].get("tags", [])
            if cell["cell_type"] == "code" and "setup" not in tags:
                with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):  # as Optax needs
                    exec("".join(cell["source"]), names)
                names |= sizes if "sizes" in tags else {}
        return names

    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", plt.close)
    return run


def test_quickstart(capsys):
    runpy.run_path(str(ROOT / "examples/quickstart.py"))
    printed = capsys.readouterr().out
    distances = [float(x) for x in re.findall(r"^  \w+ +(\S+)$", printed, re.MULTILINE)]
    assert f'"{jaxlin.default_implementation()}"' in printed
    assert len(distances) == 8
    assert max(distances) < TOLERANCE["bfloat16"]


def test_training_follows_the_scan():
    size = {"steps": 40, "batch": 4, "length": sized(16, 96), "width": 64}
    got, want = (train.train(name, **size) for name in (jaxlin.default_implementation(), "reference"))
    assert want[-5:].mean() < want[0] - 1.5
    np.testing.assert_allclose(got, want, atol=0.01)


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/sharding.md", "docs/layers.md"])
def test_documented_code(page, quick_default):
    assert np.isfinite(np.float32(documented(page)["out"])).all()


@pytest.mark.exhaustive
def test_the_readmes_lines_tune_and_sample_a_trained_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, optimiser = np.arange(4 * 33).reshape(4, 33), models.adamw(5e-3)
    model = models.init(jax.random.key(0), "rwkv7", vocabulary=8, width=64, layers=2)
    moments, step = optimiser.init(model), train.make_step(optimiser, None)
    for _ in range(30):
        model, moments, _ = step(model, moments, text % 8, None)
    torch_files.save({name: torch_files.tensor(x) for name, x in model.items()}, "model.pth")
    names = {"jax": jax, "batches": [-text % 8] * 100}
    with jax.numpy_dtype_promotion("standard"):
        exec(re.search(r"```py\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], names)
    assert models.generate(model, [0], 5, temperature=0)[0].tolist() == [1, 2, 3, 4, 5]
    assert names["tokens"][1, :5].tolist() == [7, 6, 5, 4, 3]


def test_the_models_page_and_its_resumed_run(tmp_path, monkeypatch, quick_default):
    monkeypatch.setattr(tempfile, "mkdtemp", lambda *_, real=tempfile.mkdtemp, **__: real(dir=tmp_path))
    with jax.numpy_dtype_promotion("standard"):  # as Optax needs
        names = documented("docs/models.md")
        assert names["losses"] == names["train"](3, tmp_path / "unbroken")
    assert len(set(names["losses"])) == 3


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", ["checkpoints", "cross_entropy", "forward", "initial", "placement", "sampling", "tuning", "flax", "equinox"]
)
def test_the_models_docstrings(name, tmp_path):
    parameters = models.init(jax.random.key(0), "rwkv7", vocabulary=256, width=64, layers=1)
    names = {"jax": jax, "jnp": jax.numpy, "models": models, "parameters": parameters, "folder": tmp_path}
    results = doctest.testmod(importlib.import_module(f"jaxlin.models.{name}"), extraglobs=names)
    assert results.attempted > results.failed == 0


def test_streamed_text_joins_the_bytes_of_a_character(monkeypatch):
    """Optional: `uv run --isolated --python 3.13 --extra generate pytest tests/test_examples.py`."""
    tokenizer = pytest.importorskip("pyrwkv_tokenizer").RWKVTokenizer()
    tokens = [*tokenizer.encode(" Zürich,\n'\\ 東京"), *(byte + 1 for byte in "🦆".encode()), 65535, 0, 5]
    pieces = iter(np.resize(tokens, (9, generate.STEPS_A_CALL)))
    monkeypatch.setattr(models, "generate", lambda *_, **__: (next(pieces), None))
    assert "".join(generate.stream({}, "In", 50, 0, 1, 1)) == " Zürich,\n'\\ 東京🦆"


MODULES = [*(f"ops.{name}" for name in (*ARGUMENTS, "gated", "token_shift_mix")), "device"]
MODULES += [f"layers.{name}" for name in ("rwkv7", "rwkv6", "retnet", "flax", "equinox")]


@pytest.mark.parametrize("name", only(MODULES, lambda name: not name.startswith("layers")))
def test_docstrings(name):
    module = importlib.import_module(f"jaxlin.{name}")
    names = {"jaxlin": jaxlin, "jnp": jax.numpy, name.rpartition(".")[2]: module}
    with jax.default_device("cpu"):
        results = doctest.testmod(module, extraglobs=names)
    assert results.attempted > results.failed == 0


def test_the_manuals_tables_are_made_from_the_figures():
    assert report.page() == report.PAGE.read_text(), "run python -m benchmarks.report"


def test_the_tour(notebook):
    names = notebook("tour", B=1, H=2, LENGTHS=[16])
    assert max(error for errors in names["errors"].values() for error in errors.values()) < TOLERANCE["bfloat16"]
    assert names["previous"].ravel().tolist() == [0, 10, 20]


def test_the_flax_notebook(notebook):
    names = notebook("flax_language_model", WIDTH=64, LAYERS=1, BATCH=8, LENGTH=16, STEPS=60)
    assert np.mean(names["losses"][-5:]) < names["losses"][0] - 2
    assert np.mean(names["written"] < 128) > 0.9


def test_the_equinox_notebook(notebook):
    names = notebook("equinox_state_tuning", LAYERS=1, LENGTH=4, STEPS=40)
    assert names["losses"][-1] < names["losses"][40] < names["losses"][0]
    assert (names["tuning_losses"][-1] < names["tuning_losses"][0]).all()
    assert np.mean(names["guesses"] == (np.arange(16) + 5) % 16) > 0.75


def test_the_notebooks_name_the_projects_repository():
    for file in link.FILES:
        text = file.read_text()
        assert link.linked(text) == text, f"run examples/link.py for {file.name}"
        assert link.linked(text.replace("/jaxlin/blob/", "/other/blob/")) == text
