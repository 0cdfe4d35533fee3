"""The examples, the notebooks and the manual's code run as written."""

import doctest
import importlib
import json
import re
import runpy
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from harness import ARGUMENTS, TOLERANCE, sized

import jaxlin
from benchmarks import report
from examples import link, train

pytestmark = pytest.mark.usefixtures("short_chunks")
ROOT = Path(__file__).parent.parent


def documented(page):
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)), names)
    return names


@pytest.fixture
def notebook(monkeypatch):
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
    size = {"steps": 40, "batch": sized(2, 4), "length": sized(16, 96), "width": 64}
    got, want = (train.train(name, **size) for name in (jaxlin.default_implementation(), "reference"))
    assert want[-5:].mean() < want[0] - 1.5
    np.testing.assert_allclose(got, want, atol=0.01)


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/sharding.md", "docs/layers.md"])
def test_documented_code(page):
    assert np.isfinite(np.float32(documented(page)["out"])).all()


MODULES = [*(f"ops.{name}" for name in (*ARGUMENTS, "token_shift_mix")), "device"]
MODULES += [f"layers.{name}" for name in ("rwkv7", "rwkv6", "retnet", "flax", "equinox")]


@pytest.mark.parametrize("name", MODULES)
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
    assert (names["tuning_losses"][-1] < names["tuning_losses"][0] / 2).all()


def test_the_notebooks_name_the_projects_repository():
    for file in link.FILES:
        text = file.read_text()
        assert link.linked(text) == text, f"run examples/link.py for {file.name}"
        assert link.linked(text.replace("/jaxlin/blob/", "/other/blob/")) == text
