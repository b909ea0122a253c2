"""Tables and a plot from the results of benchmarks.solve; needs no GPU.

Of cells that several files share, the last file's is kept:

    python -m benchmarks.solve_report first.json second.json --output build/solve
"""

import argparse
import json
from pathlib import Path

from benchmarks.solve_cases import CASES, PEERS, PRECISIONS
from ssblast_gemm.runtime import write_atomically

FORMAT_VERSION = 1

_LEGEND = """\
Times are median wall-clock milliseconds of the whole call. Ratios are a peer's time over that of
`auto` in the same run. † marks an answer that misses the accuracy contract, and ‡ a peer that
fell back to float64. A named precision that escalated is followed by the one that gave x.
"""


def save(cells, stem):
    document = json.dumps({"version": FORMAT_VERSION, "cells": cells}, indent=1)
    write_atomically(Path(f"{stem}.json"), document)
    write_atomically(Path(f"{stem}.md"), markdown(cells))


def load(paths):
    cells = {}
    for path in paths:
        document = json.loads(path.read_text(encoding="utf-8"))
        if document.get("version") != FORMAT_VERSION:
            raise SystemExit(f"{path} is not a version {FORMAT_VERSION} result file")
        for cell in document["cells"]:
            cells[cell["case"], cell["hardware"], cell["family"], cell["n"]] = cell
    return list(cells.values())


def summary(cell):
    """One line, to follow a run by."""
    head = f"{cell['case']} {cell['family']} n={cell['n']}: "
    if "startup" in cell:
        return head + json.dumps(cell["startup"])
    results = cell["results"]
    parts = [
        f"{name} {result.get('error') or _time(name, result)}" for name, result in results.items()
    ]
    parts += [f"× {name} {ratio:.2f}" for name, ratio in _speedups(cell).items()]
    if auto := _timed(cell).get("auto"):
        phases = " ".join(f"{name}={_ms(seconds)}" for name, seconds in auto["phases"].items())
        parts.append(f"{auto['precision']}, {auto['iterations']} steps, {phases}")
    return head + " | ".join(parts)


def markdown(cells):
    sections = [_LEGEND]
    for (case, hardware), group in _grouped(cells, "case", "hardware").items():
        title = CASES[case].title if case in CASES else "First calls"
        software = "; ".join(dict.fromkeys(cell["software"] for cell in group))
        sections.append(f"## {title}\n\n{hardware}; {software}.\n")
        if case == "startup":
            sections.append(_table(_startup_rows(group)))
        else:
            sections += [_table(_speed_rows(group)), _table(_auto_rows(group))]
    return "\n".join(filter(None, sections))


def _grouped(cells, *keys):
    groups = {}
    for cell in cells:
        groups.setdefault(tuple(cell[key] for key in keys), []).append(cell)
    return groups


def _timed(cell):
    return {name: result for name, result in cell["results"].items() if "seconds" in result}


def _speedups(cell):
    """Returns each peer's time over that of our first contender."""
    results = _timed(cell)
    ours = next((result["seconds"] for name, result in results.items() if name in PRECISIONS), None)
    if ours is None:
        return {}
    return {name: result["seconds"] / ours for name, result in results.items() if name in PEERS}


def _ms(seconds):
    milliseconds = 1e3 * seconds
    return f"{milliseconds:,.0f}" if milliseconds >= 100 else f"{milliseconds:.3g}"


def _time(name, result):
    if "error" in result:
        return result["error"].partition(":")[0]
    text = _ms(result["seconds"]) + "†" * (not result["meets_contract"])
    if name != "auto" and result.get("precision", name) != name:
        text += f" → {result['precision']}"
    return text + "‡" * result.get("fell_back", False)


def _speed_rows(cells):
    for cell in cells:
        results, speedups = _timed(cell), _speedups(cell)
        row = {"family": cell["family"], "n": f"{cell['n']:,}"}
        row |= {name: _time(name, result) for name, result in cell["results"].items()}
        if speedups:
            baseline = next(iter(speedups))
            row[f"× {baseline}"] = f"{speedups[baseline]:.2f}"
        if len(speedups) > 1:
            fastest = min(speedups, key=speedups.get)
            row["× fastest peer"] = f"{speedups[fastest]:.2f} ({fastest})"
        named = [results[name]["seconds"] for name in PRECISIONS[1:] if name in results]
        if named and "auto" in results:
            row["auto / best named"] = f"{results['auto']['seconds'] / min(named):.2f}"
        yield row


def _auto_rows(cells):
    for cell in cells:
        if auto := _timed(cell).get("auto"):
            row = {
                "family": cell["family"],
                "n": f"{cell['n']:,}",
                "precision": auto["precision"],
                "steps": auto["iterations"],
                "backward error": f"{auto['backward_error']:.0e}",
                "componentwise": f"{auto['componentwise_error']:.0e}",
            }
            if "peak_bytes" in auto:
                row["GiB beyond A"] = f"{auto['peak_bytes'] / 2**30:.2f}"
            yield row | {f"{name} ms": _ms(seconds) for name, seconds in auto["phases"].items()}


def _startup_rows(cells):
    for cell in cells:
        for record in cell["startup"]:
            yield {
                "family": cell["family"],
                "n": f"{record['n']:,}",
                "situation": record["situation"],
                "first call": _ms(record["first"]),
                "warm call": _ms(record["warm"]),
                "ratio": f"{record['first'] / record['warm']:.2f}",
            }


def _table(rows):
    rows = list(rows)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns)]
    lines += [[str(row.get(column, "")) for column in columns] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) if rows else ""


def plot(cells, stem):
    """Speed against n, a line to a family: beside the baseline, and beside the fastest peer."""
    from matplotlib.figure import Figure

    cells = [cell for cell in cells if "results" in cell and _speedups(cell)]
    main = [cell for cell in cells if cell["case"] in ("families", "conditioned", "small")]
    cells = main or [cell for cell in cells if cell["case"] == cells[0]["case"]]
    if not cells:
        return
    cells = [cell for cell in cells if cell["hardware"] == cells[0]["hardware"]]
    baseline = next(iter(_speedups(cells[0])))
    panels = {
        f"beside float64 {baseline}": lambda speedups: speedups.get(baseline, float("nan")),
        "beside the fastest peer": lambda speedups: min(speedups.values()),
    }
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    sizes = sorted({cell["n"] for cell in cells})
    for axes, (title, pick) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        for number, ((family,), group) in enumerate(_grouped(cells, "family").items()):
            points = sorted((cell["n"], pick(_speedups(cell))) for cell in group)
            style = "-" if number < 10 else "--"  # the colours repeat after ten
            axes.plot(*zip(*points, strict=True), marker="o", linestyle=style, label=family)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(title=title, xlabel="n", xscale="log")
        axes.set_xticks(sizes, [f"{n:,}" for n in sizes], fontsize=8, rotation=45)
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.axes[0].set(ylabel="peer's time / solve's time", ylim=(0, None))
    figure.legend(handles=figure.axes[0].get_legend_handles_labels()[0], loc="outside right")
    figure.suptitle(f"solve(A, b) on {cells[0]['hardware']}")
    figure.savefig(f"{stem}.png", dpi=110)


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, default=Path("build/solve"), metavar="STEM")
    arguments = parser.parse_args(argv)
    cells = load(arguments.results)
    save(cells, arguments.output)
    plot(cells, arguments.output)


if __name__ == "__main__":
    main()
