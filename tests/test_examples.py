"""The examples and the README's code run as written."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import train
from harness import TOLERANCE

import jaxlin

ROOT = Path(__file__).parent.parent


def test_quickstart(capsys):
    runpy.run_path(str(ROOT / "examples/quickstart.py"))
    printed = capsys.readouterr().out
    distances = [float(x) for x in re.findall(r"^  \w+ +(\S+)$", printed, re.MULTILINE)]
    assert f'"{jaxlin.default_implementation()}"' in printed
    assert len(distances) == 8
    assert max(distances) < TOLERANCE["bfloat16"]


def test_training_follows_the_scan():
    size = {"steps": 40, "batch": 4, "length": 96, "width": 64}
    got, want = (train.train(name, **size) for name in (jaxlin.default_implementation(), "reference"))
    assert want[-5:].mean() < want[0] - 1.5
    np.testing.assert_allclose(got, want, atol=0.01)


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/sharding.md", "docs/layers.md"])
def test_documented_code(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    names = {}
    exec("\n".join(blocks), names)
    assert np.isfinite(np.float32(names["out"])).all()
