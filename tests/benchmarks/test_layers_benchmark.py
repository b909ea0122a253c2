"""The benchmark of real layers lays out its tables, and writes them into its page."""

from benchmarks import layers


def test_a_table_replaces_only_its_own_place(tmp_path):
    cases = [layers.Case("bf16", (1, 2, 3)), layers.Case("f16", (4, 5, 6), bias=True)]
    times = dict(zip(cases, [[(1e-6, 2e-6), (1, 1)], [(1e-3, 8e-3), (2, 8)]], strict=True))
    kept = "<!-- benchmarks.layers: untuned by do_bench -->\nkept\n<!-- end -->\n"
    page = tmp_path / "page.md"
    page.write_text(f"<!-- benchmarks.layers: untuned -->\n<!-- end -->\n{kept}")
    layers.write_tables(page, {"untuned": layers.table(cases, times, "A GPU")})
    assert page.read_text(encoding="utf-8") == (
        "<!-- benchmarks.layers: untuned -->\n\n"
        "| M × N × K | bf16 | f16 |\n"
        "| --- | --- | --- |\n"
        "| 1 × 2 × 3 | 2.000 / 1.000 (1.0) |  |\n"
        "| 4 × 5 × 6, bias |  | 8.000 / 4.000 (1,000.0) |\n\n"
        f"*The geometric mean is 4.000 / 2.000. A GPU.*\n\n<!-- end -->\n{kept}"
    )


def test_the_page_has_a_place_for_every_part():
    text = layers.PAGE.read_text(encoding="utf-8")
    assert all(f"<!-- benchmarks.layers: {part} -->" in text for part in layers.PARTS)
