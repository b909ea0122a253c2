"""The problems on which the solver is timed, as the tables of the README and docs/ show them."""

from typing import NamedTuple

DIGITS = ("int8x3", "int8x4", "int8x5", "int8x6")
PRECISIONS = ("auto", "nvfp4", "mxfp8", "fp8", "fp16", "fp16x2", "fp32", *DIGITS, "fp64")


class Case(NamedTuple):
    n: int
    #: Of families.py. The members of a batch are "gaussian" or "complex".
    family: str = "gaussian"
    members: int = 1
    columns: int = 1
    assume_a: str = "gen"
    precision: str = "auto"
    #: What is timed; a key of PROGRAMS in solve_programs.py.
    program: str = "one solve"
    #: How many solves the program makes, and by how much n grows between them.
    solves: int = 1
    step: int = 0
    device: str = "cuda"
    #: NumPy in and out, with any transfers timed.
    from_host: bool = False
    #: Forces the kernels of another GPU generation.
    kernel_family: str = ""


class Table(NamedTuple):
    corner: str
    #: The case of each row and column, by their labels.
    rows: dict[str, dict[str, Case]]
    #: What a cell shows; a key of CELLS in solve_report.py.
    cell: str = "beside the fastest"

    @property
    def cases(self):
        return [case for row in self.rows.values() for case in row.values()]


def _by_size(sizes, family="gaussian", **options):
    return {f"{n:,}": Case(n, family, **options) for n in sizes}


def _growing(n, step):
    return Case(n, program="growing sizes", solves=40, step=step)


def _batch(members, n, kinds=("real",), columns=1, **options):
    """Returns a row's label and its cases."""
    real = Case(n, members=members, columns=columns, **options)
    cases = {
        "real": real,
        "`pos`": real._replace(assume_a="pos"),
        "complex": real._replace(family="complex"),
    }
    label = f"{members:,} × {n:,}²" + f", {columns} columns" * (columns > 1)
    return label, {kind: cases[kind] for kind in kinds}


_SIZES, _ALL_SIZES = (1024, 2048, 4096, 16384), (1024, 2048, 4096, 16384, 32768)
_LARGE, _KEPT = (4096, 16384), (1024, 3000, 16384)
_ALL_KINDS = ("real", "`pos`", "complex")
_ON_CPU = {"device": "cpu", "from_host": True}
_GROWING = {
    f"from {n:,}, by {step}": _growing(n, step)
    for n, step in ((600, 7), (1000, 13), (2000, 29), (4000, 61))
}
_FAMILIES = {
    **{f"`{name}`": _by_size(_ALL_SIZES, name) for name in ("gaussian", "kernel", "dominant")},
    **{f"`{name}`": _by_size(_SIZES, name) for name in ("scaled", "bem", "shuffled")},
    **{f"`{name}`": _by_size(_LARGE, name) for name in ("jitter", "spline", "cond1e8", "cond1e12")},
}

#: Each is written between the markers of its name. They are measured in this order, and a case
#: that stands in several is measured once. Growing sizes come first, so that no size has been seen.
TABLES = {
    "growing": Table("n", {"40 calls": _GROWING}),
    "readme-growing": Table("n", {"40 new random matrices": _GROWING}, "beside torch"),
    "readme-sizes": Table(
        "n",
        {
            "random": _FAMILIES["`gaussian`"],
            "Gaussian-process kernel": _FAMILIES["`kernel`"],
            "the same, beside Cholesky": _by_size(_ALL_SIZES, "kernel", assume_a="pos"),
            "diagonally dominant": _FAMILIES["`dominant`"],
            "condition number 10¹²": _FAMILIES["`cond1e12`"],
            "random, with n right-hand sides": {f"{n:,}": Case(n, columns=n) for n in _LARGE},
        },
        "beside torch",
    ),
    "headline": Table("", {"": _by_size([16384])}, "headline"),
    "families": Table("n", _FAMILIES),
    "choices": Table("n", _FAMILIES, "choice"),
    "pos": Table(
        "n",
        {
            "`kernel`": _by_size(_ALL_SIZES, "kernel", assume_a="pos"),
            "`jitter`": _by_size(_SIZES, "jitter", assume_a="pos"),
        },
    ),
    "kept": Table(
        "n",
        {
            "100 more solves": _by_size(_KEPT, program="more solves", solves=100),
            "`factorize` and one solve": _by_size(_KEPT, program="factor and solve"),
            "`factorize` and 10 solves": _by_size(_KEPT, program="factor and solve", solves=10),
        },
    ),
    "gradient": Table("n", {"a solve and its gradient": _by_size(_KEPT, program="gradient")}),
    "small": Table(
        "n",
        {
            "`gaussian`": _by_size((2, 32, 64, 128, 256, 512, 700)),
            "`kernel` as `pos`": _by_size((64, 256, 512), "kernel", assume_a="pos"),
            "`complex`": _by_size((64, 256, 512), "complex"),
        },
    ),
    "batches": Table(
        "Batch",
        dict(
            [
                _batch(65536, 3),
                _batch(65536, 8, _ALL_KINDS),
                _batch(65536, 17),
                _batch(16384, 32),
                _batch(4096, 64, _ALL_KINDS),
                _batch(2048, 128),
                _batch(512, 256, _ALL_KINDS),
                _batch(128, 512),
                _batch(64, 1024),
                _batch(8, 4096),
                _batch(16, 64),
                _batch(4096, 32, columns=8),
                _batch(4096, 32, columns=32),
            ]
        ),
    ),
    "graph": Table("n", {"one replay": _by_size((100, 900, 4096), program="graph")}),
    "columns": Table(
        "n",
        {
            "64 columns": _by_size((1024, *_LARGE), columns=64),
            "512 columns": _by_size(_LARGE, columns=512),
            "n columns": {f"{n:,}": Case(n, columns=n) for n in _LARGE},
            "2,048 columns on kept factors of `kernel` as `pos`": _by_size(
                _LARGE, "kernel", columns=2048, assume_a="pos", program="more solves"
            ),
        },
    ),
    "host": Table("n", {"`gaussian`": _by_size((500, 700, 1000, 2000, 4096), from_host=True)}),
    "first": Table(
        "n",
        {
            "a new process, with empty caches": _by_size((600, 16384), program="empty caches"),
            "a new process, with the kernels on disk": _by_size((600, 16384), program="first call"),
        },
        "seconds",
    ),
    "cpu": Table(
        "n",
        {
            "one solve": _by_size((32, 100, 500, 2000, 6000), **_ON_CPU),
            "one more solve on kept factors": _by_size(
                (32, 500, 2000), program="more solves", **_ON_CPU
            ),
            "n columns": {f"{n:,}": Case(n, columns=n, **_ON_CPU) for n in (100, 500, 2000)},
        },
    ),
    "cpu-batches": Table(
        "Batch", dict(_batch(*shape, **_ON_CPU) for shape in ((50000, 3), (5000, 16), (500, 64)))
    ),
    "other": Table(
        "n",
        {
            "`complex`": _by_size(_LARGE, "complex"),
            '`gaussian` with `precision="fp64"`': _by_size(_LARGE, precision="fp64"),
        },
    ),
    "geforce": Table(
        "n",
        {
            f"`{name}`": _by_size(_LARGE, name, kernel_family="ada")
            for name in ("gaussian", "dominant")
        },
    ),
}
