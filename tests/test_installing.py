"""What an installation is given, as far as that shows without a network. `.ci/lowest` installs the floors."""

import json
import os
import subprocess
import sys
import tomllib
from importlib.metadata import distributions, version
from pathlib import Path

import jaxlib
import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).parent.parent
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRAS = PYPROJECT["project"]["optional-dependencies"]
UV = PYPROJECT["tool"]["uv"]


def allowed(name, requirements):
    return SpecifierSet(",".join(str(each.specifier) for each in map(Requirement, requirements) if each.name == name))


def test_the_installed_plugin_and_runtime_are_of_jaxlibs_release():
    names = [f"jax-cuda{major}-{part}" for major in (12, 13) for part in ("plugin", "pjrt")]
    releases = {name: each.version for name in names for each in distributions(name=name)}
    assert releases == dict.fromkeys(releases, version("jaxlib"))


def test_uv_holds_the_plugin_and_its_runtime_to_one_release():
    (plugin,) = allowed("jax-cuda13-plugin", UV["constraint-dependencies"])
    (runtime,) = allowed("jax-cuda13-pjrt", UV["override-dependencies"])
    assert plugin == runtime
    assert plugin.operator == "=="
    assert plugin.version in allowed("jax", PYPROJECT["project"]["dependencies"] + EXTRAS["cuda13"])


def test_uvs_settings_are_those_that_0_9_30_reads():
    """Before adding one, try it there. A table in a list of dependencies stops 0.9.30 and 0.11.10."""
    assert set(UV) == {"default-groups", "conflicts", "override-dependencies", "constraint-dependencies"}
    assert all(isinstance(each, str) for each in UV["override-dependencies"] + UV["constraint-dependencies"])


@pytest.mark.parametrize("cuda", ["cuda12", "cuda13"])
@pytest.mark.parametrize("later", EXTRAS)
def test_no_later_extra_moves_jax_from_under_its_plugin(cuda, later):
    assert set(allowed("jax", EXTRAS[later])) <= set(allowed("jax", EXTRAS[cuda]))
    assert not allowed("jaxlib", EXTRAS[later])


def test_every_dependency_has_a_floor():
    lists = [PYPROJECT["project"]["dependencies"], *EXTRAS.values(), *PYPROJECT["dependency-groups"].values()]
    requirements = [line for lines in lists for line in lines]
    for name in {Requirement(line).name for line in requirements} - {"jaxlin"}:
        assert {each.operator for each in allowed(name, requirements)} & {">=", "~="}, name


@pytest.mark.parametrize(
    ("extra", "name", "release"),
    [
        ("flax", "flax", "0.12.12"),
        ("flax", "optax", "0.2.7"),
        ("examples", "optax", "0.2.7"),
        ("equinox", "equinox", "0.13.0"),
    ],
)
def test_releases_that_do_not_import_are_refused(extra, name, release):
    assert release not in allowed(name, EXTRAS[extra])


@pytest.mark.parametrize("imported", [True, False])
@pytest.mark.parametrize("notebook", sorted(ROOT.glob("examples/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_keeps_the_numpy_that_its_kernel_has_imported(monkeypatch, notebook, imported):
    (cell,) = (
        each for each in json.loads(notebook.read_text())["cells"] if "setup" in each["metadata"].get("tags", [])
    )
    (install,) = (line for line in cell["source"] if line.startswith("%pip"))
    names = {}
    with monkeypatch.context() as patch:
        if not imported:
            patch.delitem(sys.modules, "numpy")
        exec("".join(line for line in cell["source"] if not line.startswith("%")), names)
    pins = [word for word in install.format(**names).split() if word.startswith("numpy")]
    assert pins == ([f"numpy=={np.__version__}"] if imported else [])


def test_a_plugin_of_another_release_is_named(tmp_path):
    for name in ("jax_cuda12_plugin", "jax_cuda13_plugin"):  # these hide the installed one
        (tmp_path / name).mkdir()
        for module in ("__init__", "_triton", "version"):
            (tmp_path / name / f"{module}.py").write_text('__version__ = "0.1.2"')
    (tmp_path / "jax_cuda12_plugin-0.1.2.dist-info").mkdir()
    (tmp_path / "jax_cuda12_plugin-0.1.2.dist-info/METADATA").write_text("Name: jax-cuda12-plugin\nVersion: 0.1.2")
    program = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
import jax, jaxlin
x, mix = jax.numpy.ones((1, 4, 8)), jax.numpy.ones((1, 8))
jax.block_until_ready(jaxlin.token_shift_mix(x, mix, implementation="interpret"))
print("interpreted")
jaxlin.device.compute_capability = lambda: 90
jax.jit(jaxlin.token_shift_mix).trace(x, mix).lower(lowering_platforms=("cuda",))
"""
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.stdout == "interpreted\n", result.stderr
    (error,) = (line for line in result.stderr.splitlines() if line.startswith("RuntimeError"))
    assert f"same release as jaxlib, {jaxlib.__version__}, got " in error
    assert "jax-cuda12-plugin 0.1.2" in error
