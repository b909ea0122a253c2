"""What the solver is measured on, and beside whom."""

from dataclasses import dataclass

from benchmarks.irs import IRS_MODES

DIGITS = ("int8x3", "int8x4", "int8x5", "int8x6")
PRECISIONS = ("auto", "nvfp4", "mxfp8", "fp8", "fp16", "fp16x2", "fp32", *DIGITS, "fp64")
PEERS = ("torch", "cupy", "scipy", "torch-f32", *IRS_MODES)

_GENERAL = ("gaussian", "uniform", "scaled", "kernel", "bem", "shifted", "dominant", "shuffled")
_LARGE, _TORCH = (4096, 16384, 32768), ("auto", "torch")
_USUAL = ("auto", "torch", "cupy", "irs-f16", "irs-tf32", "irs-f32", "scipy")


@dataclass(frozen=True)
class Case:
    title: str
    families: tuple[str, ...]
    sizes: tuple[int, ...]
    contenders: tuple[str, ...]
    """Precisions of `solve`, and peers. The first peer is the one that speed is stated against."""
    right_hand_sides: int | None = 1
    """None for n of them."""
    solves: int = 0
    """If not 0, A is factored once and that many solves follow."""
    times_factoring: bool = True
    assume_a: str = "gen"
    device: str = "cuda"
    from_host: bool = False
    """NumPy in and out, with the transfers timed."""
    kernel_family: str | None = None
    """Forces the kernels of another GPU generation."""


CASES = {
    "families": Case("Matrix families", _GENERAL, (1024, 2048, *_LARGE), _USUAL),
    "conditioned": Case(
        "Ill-conditioned matrices",
        ("jitter", "spline", "sine", "cond1e6", "cond1e8", "cond1e12"),
        (4096, 16384),
        _USUAL,
    ),
    "jitter": Case(
        "A noise-free Gaussian process, beside Cholesky",
        ("jitter",),
        _LARGE,
        _TORCH,
        assume_a="pos",
    ),
    "fp64": Case("Float64 factors", ("gaussian",), _LARGE, ("fp64", "torch")),
    "small": Case("Small systems", ("gaussian", "dominant"), (64, 256, 512), _USUAL),
    "ada": Case(
        "A GeForce's kernels, beside a float32 LU with refinement",
        ("gaussian", "dominant"),
        (4096, 16384),
        ("auto", "torch-f32"),
        kernel_family="ada",
    ),
    "precisions": Case(
        "Named precisions",
        ("gaussian", "kernel", "bem", "dominant"),
        (16384,),
        (*PRECISIONS, "torch"),
    ),
    "host": Case(
        "NumPy in and out",
        ("gaussian",),
        (500, 700, 1000, 2000, 4096, 16384),
        ("auto", "cupy", "scipy", "torch"),
        from_host=True,
    ),
    "largest": Case("The largest size", ("gaussian", "dominant"), (65536,), ("auto", "torch")),
    "complex": Case(
        "Complex matrices", ("complex",), (16384,), ("auto", "torch", "cupy", "irs-f16")
    ),
    "pos": Case(
        "Positive definite, beside Cholesky",
        ("kernel",),
        _LARGE,
        ("auto", "torch", "cupy"),
        assume_a="pos",
    ),
    "many": Case(
        "64 right-hand sides",
        ("gaussian",),
        (16384,),
        ("auto", "torch", "cupy", "irs-tf32"),
        right_hand_sides=64,
    ),
    "512": Case("512 right-hand sides", ("gaussian",), _LARGE[:2], _TORCH, right_hand_sides=512),
    "inverse": Case("n right-hand sides", ("gaussian",), _LARGE[:2], _TORCH, right_hand_sides=None),
    "10-solves": Case("Factoring and 10 solves", ("gaussian",), _LARGE[:2], _TORCH, solves=10),
    "200-solves": Case("Factoring and 200 solves", ("gaussian",), _LARGE[:2], _TORCH, solves=200),
    "variance": Case(
        "2,048 columns on warm Cholesky factors",
        ("kernel",),
        (16384,),
        _TORCH,
        right_hand_sides=2048,
        solves=1,
        times_factoring=False,
        assume_a="pos",
    ),
    "cpu-repeated": Case(
        "A repeated solve on the CPU",
        ("gaussian",),
        (32, 1500),
        ("auto", "scipy"),
        solves=1,
        times_factoring=False,
        device="cpu",
        from_host=True,
    ),
    "cpu-columns": Case(
        "10,000 columns on the CPU",
        ("gaussian",),
        (1200,),
        ("auto", "scipy"),
        right_hand_sides=10_000,
        device="cpu",
        from_host=True,
    ),
    "cpu-inverse": Case(
        "n right-hand sides on the CPU",
        ("gaussian",),
        (100, 500),
        ("auto", "scipy"),
        right_hand_sides=None,
        device="cpu",
        from_host=True,
    ),
    "cpu": Case(
        "On the CPU",
        ("gaussian",),
        (500, 2000, 6000),
        ("auto", "scipy"),
        device="cpu",
        from_host=True,
    ),
}
