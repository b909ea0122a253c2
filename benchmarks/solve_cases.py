"""What the solver is measured on, and beside whom."""

from dataclasses import dataclass

from benchmarks.irs import IRS_MODES

DIGITS = ("int8x3", "int8x4", "int8x5", "int8x6")
PRECISIONS = ("auto", "nvfp4", "mxfp8", "fp8", "fp16", "fp16x2", "fp32", *DIGITS, "fp64")
PEERS = ("torch", "cupy", "scipy", *IRS_MODES)

_GENERAL = ("gaussian", "uniform", "scaled", "kernel", "bem", "shifted", "dominant")
_USUAL = ("auto", "torch", "cupy", "irs-f16", "irs-tf32", "irs-f32", "scipy")


@dataclass(frozen=True)
class Case:
    title: str
    families: tuple[str, ...]
    sizes: tuple[int, ...]
    contenders: tuple[str, ...]
    """Precisions of `solve`, and peers. The first peer is the one that speed is stated against."""
    right_hand_sides: int = 1
    assume_a: str = "gen"
    device: str = "cuda"
    from_host: bool = False
    """NumPy in and out, with the transfers timed."""


CASES = {
    "families": Case("Matrix families", _GENERAL, (1024, 4096, 16384, 32768), _USUAL),
    "conditioned": Case("Ill-conditioned matrices", ("cond1e4", "cond1e8"), (16384,), _USUAL),
    "small": Case("Small systems", ("gaussian", "dominant"), (64, 256, 512, 2048), _USUAL),
    "precisions": Case(
        "Named precisions",
        ("gaussian", "kernel", "bem", "dominant"),
        (16384,),
        (*PRECISIONS, "torch"),
    ),
    "host": Case(
        "NumPy in and out", ("gaussian",), (16384,), ("auto", "cupy", "torch"), from_host=True
    ),
    "largest": Case("The largest size", ("gaussian", "dominant"), (65536,), ("auto", "torch")),
    "complex": Case(
        "Complex matrices", ("complex",), (16384,), ("auto", "torch", "cupy", "irs-f16")
    ),
    "pos": Case(
        "Positive definite, beside Cholesky",
        ("kernel",),
        (16384, 32768),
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
    "cpu": Case(
        "On the CPU",
        ("gaussian",),
        (500, 2000, 6000),
        ("auto", "scipy"),
        device="cpu",
        from_host=True,
    ),
}
