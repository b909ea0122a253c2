import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


def run_examples(page):
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL):
        exec(example, names)
    return names


@pytest.mark.timeout(120)
def test_the_gemm_examples_end_with_a_good_nvfp4_product():
    names = run_examples("gemm.md")
    exact = 1e-6 * names["x"].double() @ names["w"].double().T
    assert (names["c"] - exact).norm() < 0.15 * exact.norm()


def test_the_emit_example_writes_its_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_examples("emit.md")["source"] == (tmp_path / "k.cu").read_text()
