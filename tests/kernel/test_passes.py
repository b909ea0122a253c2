from fractions import Fraction

import numpy as np
import pytest
import torch

from benchmarks.families import make
from ssblast_gemm.detect import nvrtc_version
from ssblast_gemm.precompile import blocked_sources
from ssblast_gemm.runtime import compile_all
from ssblast_gemm.solver.gpu.passes import GpuPasses
from ssblast_gemm.solver.gpu.vectors import GpuVectors
from ssblast_gemm.solver.matrix.equilibrate import equilibrate
from ssblast_gemm.solver.matrix.passes import Passes
from ssblast_gemm.solver.matrix.scaled import Scaled
from ssblast_gemm.solver.matrix.survey import SURVEYED
from ssblast_gemm.solver.refine.extended import extended_residual
from ssblast_gemm.solver.refine.system import System
from ssblast_gemm.solver.refine.vectors import Vectors

pytestmark = pytest.mark.timeout(600)


def scaled_window(n, family, device):
    powers = 2.0 ** torch.arange(n, dtype=torch.float64, device=device).remainder(7)
    return Scaled(make(family, n + 3, device)[2:-1, 1:-2], powers, 1 / powers.flip(0))


@pytest.mark.parametrize("family", ["gaussian", "complex"])
@pytest.mark.parametrize("n", [1, 33, 301])
def test_kernels_match_torch(kernel_device, family, n):
    scaled = scaled_window(n, family, kernel_device)
    a = scaled.matrix
    twin, fused = Passes(), GpuPasses(0, a.is_complex())
    np.testing.assert_array_equal(fused.row_maxima(a), twin.row_maxima(a))
    assert torch.equal(fused.checksum(a), twin.checksum(a))
    found, expected = (float(each.asymmetry(a, scaled.rows)) for each in (fused, twin))
    assert found == pytest.approx(expected, 1e-6)

    copies = a.new_zeros(
        (2, n + 2, n + 2), dtype=torch.complex64 if a.is_complex() else torch.float32
    )
    exponents = torch.stack(scaled[1:]).log2().long()
    np.testing.assert_allclose(
        fused.survey(scaled, exponents, copies[0])[0],
        twin.survey(scaled, exponents, copies[1])[0],
        1e-5,
    )
    assert torch.equal(copies[0], copies[1])

    vectors = make(family, n + 3, kernel_device, seed=1)[:3, :n].contiguous()
    dense = scaled.rows[:, None] * a * scaled.columns
    for passes in (twin, fused):
        for transposed, matrix in ((False, dense.T), (True, dense)):
            for some in (vectors[:1], vectors):
                expected = some @ matrix, some.abs() @ matrix.abs()
                found = passes.multiply_accurately(scaled, some, transposed)
                largest = float(expected[1].max())
                torch.testing.assert_close(found[0], expected[0], rtol=0, atol=1e-14 * largest)
                # The kernel takes complex magnitudes from float32 square roots, rounded down.
                is_rough = passes is fused and a.is_complex()
                short = expected[1] - found[1]
                assert (short >= -(1e-14 + is_rough * 2.0**-22) * largest).all()
                assert (short <= 1e-14 * largest + is_rough * 2.0**-17 * expected[1]).all()
            found = passes.multiply(scaled, vectors[:1], transposed)
            torch.testing.assert_close(found, expected[0][:1], rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("family", ["gaussian", "complex"])
def test_scales_by_the_diagonal_match_torch(kernel_device, family):
    a = scaled_window(300, family, kernel_device).matrix
    a.diagonal()[:9] = a.new_tensor([1, 2, 4, 0.5, 5e-324, 1e308, 0, torch.inf, torch.nan])
    found, expected = (p.scale_by_diagonal(a) for p in (GpuPasses(0, a.is_complex()), Passes()))
    assert torch.equal(found[0].rows, expected[0].rows) and torch.equal(found[1], expected[1])
    torch.testing.assert_close(found[2], expected[2], rtol=1e-15, atol=0, equal_nan=True)
    assert found[1][0, :6].tolist() == [-1, -1, -2, 0, 536, -512]
    assert torch.equal(found[2].isnan(), ~((a.diagonal().real > 0) & a.diagonal().isfinite()))


@pytest.mark.parametrize("family", ["gaussian", "complex"])
def test_kernels_take_a_strip_of_rows(kernel_device, family):
    scaled, own = scaled_window(150, family, kernel_device), slice(37, 112)
    strip = Scaled(scaled.matrix[own], scaled.rows[own], scaled.columns)
    dense = scaled.write_to(torch.empty_like(scaled.matrix))[own]
    vectors, sizes = scaled.matrix[:2].contiguous(), dense.abs()
    places = torch.arange(150, device=kernel_device).flip(0) + 3
    for passes in (Passes(), GpuPasses(0, family == "complex")):
        found = scaled.rows.new_zeros((SURVEYED, 150))
        passes.measure(strip, own.start, found, None)
        torch.testing.assert_close(found[0, own], sizes.sum(1), rtol=1e-6, atol=0)
        torch.testing.assert_close(found[4, own], sizes.diagonal(own.start), rtol=1e-6, atol=0)
        assert not found[0, : own.start].any() and not found[0, own.stop :].any()
        for x, matrix, transposed in ((vectors, dense.T, False), (vectors[:, own], dense, True)):
            torch.testing.assert_close(passes.accurate_product(strip, x, transposed), x @ matrix)
        for dtype in (dense.dtype, torch.complex64 if dense.is_complex() else torch.float32):
            work = dense.new_zeros((160, 80), dtype=dtype)
            passes.fill_transposed(strip, places, work[:, 2:])
            assert torch.equal(work[places, 2:77], dense.T.to(dtype))
            assert work.count_nonzero() == dense.count_nonzero()


def uneven(family, n, device, decades):
    rows, columns = 10 ** (2 * decades * make("uniform", n + 1, device, seed=1)[:2, :n])
    return make(family, n, device) * rows[:, None] * columns


@pytest.mark.parametrize("decades", [8, 120])
@pytest.mark.parametrize("family", ["gaussian", "complex", "dominant"])
def test_fused_equilibration_finds_the_twins_scales(kernel_device, family, decades):
    a = uneven(family, 150, kernel_device, decades)
    twin, fused = (
        equilibrate(a, passes, None) for passes in (Passes(), GpuPasses(0, a.is_complex()))
    )
    assert torch.equal(fused.exponents, twin.exponents)
    torch.testing.assert_close(fused.scaled, twin.scaled, rtol=0, atol=0)
    np.testing.assert_allclose(fused.survey, twin.survey, 1e-5)


@pytest.mark.parametrize("decades", [0, 8, 120])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_backward_error_is_that_of_the_given_system_too(kernel_device, transposed, decades):
    a = uneven("gaussian", 90, kernel_device, decades)
    for passes, vectors in ((Passes(), Vectors()), (GpuPasses(0, False), GpuVectors(0, False))):
        matrix = equilibrate(a, passes, None)
        system = System(matrix, passes, vectors, transposed)
        given = a.T if transposed else a
        rows, columns = 2.0 ** matrix.exponents.double()[[transposed * 1, 1 - transposed]]
        # x is small and r is large just where the scales hide it.
        y = torch.where(columns > columns.min(), 0, 1.0 + 0 * columns)[None]
        b = 1e6 * (rows == rows.min()).double()[None]
        residual, magnitudes = system.residual(y, b, system.has_moderate_columns)
        errors = system.errors(residual, magnitudes, y, b, y)
        expected = max(
            float(r.abs().max() / x.abs().max() / m.abs().sum(1).max())
            for r, x, m in [
                (residual / rows, y * columns, given),
                (residual, y, rows[:, None] * given * columns),
            ]
        )
        assert errors.normwise[0] == pytest.approx(expected, 1e-12)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("transposed", [False, True])
def test_equal_terms_do_not_pile_up_rounding(kernel_device, transposed, count):
    n = 1000
    ones = torch.ones((count, n), dtype=torch.float64, device=kernel_device)
    scaled = Scaled(0.3 * ones[0].expand(n, n).contiguous(), ones[0])
    exact = float(Fraction(0.3) * n)
    for passes, roundings in ((GpuPasses(0, False), 4), (Passes(), n**0.5 / 2)):
        product = passes.multiply_accurately(scaled, ones, transposed)[0]
        assert (product - exact).abs().max() <= roundings * 2.0**-53 * exact


def test_small_terms_survive_beside_a_large_one_in_another_lane(kernel_device):
    a = torch.full((32, 32), 2.0**-56, dtype=torch.float64, device=kernel_device).fill_diagonal_(1)
    ones = torch.ones_like(a[0])
    product = GpuPasses(0, False).multiply(Scaled(a, ones), ones[None], False)[0]
    assert product.tolist() == [float(sum(map(Fraction, row))) for row in a.tolist()]


@pytest.mark.parametrize("is_sparse", [False, True])
def test_the_order_of_the_rows_does_not_make_a_matrix_look_sparse(kernel_device, is_sparse):
    a = make("dominant", 300)
    a = (a.tril(2).triu(-2) if is_sparse else a).to(kernel_device)
    for passes in (Passes(), GpuPasses(0, False)):
        for rows in (a, a.roll(7, 0)):
            assert equilibrate(rows, passes, None).profile.is_sparse == is_sparse


@pytest.mark.parametrize("unit", [1, 1j])
@pytest.mark.parametrize("far_entry", [0.1, 1e3, 1e300])
def test_row_maxima_that_are_guessed_wrongly_are_found(monkeypatch, kernel_device, far_entry, unit):
    monkeypatch.setattr("ssblast_gemm.solver.gpu.passes._NEIGHBORS", 16)
    a = make("dominant", 100, kernel_device) * unit
    a[5, 90] = far_entry
    passes = GpuPasses(0, a.is_complex())
    is_right = torch.equal(passes.guess_row_scales(a)[1], passes.scale_rows(a)[1])
    assert is_right == (far_entry < 1)
    ours, twins = (equilibrate(a, each, None) for each in (passes, Passes()))
    assert torch.equal(ours.exponents, twins.exponents)


@pytest.mark.compile
@pytest.mark.parametrize("arch", ["sm_75", "sm_90a", "sm_100a"])
def test_every_kernel_compiles(arch):
    everything = blocked_sources(has_clusters=arch != "sm_75")
    if arch != "sm_90a":
        # The border is slow to build, and its two tile sizes differ in no instruction.
        unused = "_64" if arch == "sm_75" else "_32"
        everything = [s for s in everything if "s8x" in s.name or not s.name.endswith(unused)]
    # The digit packers differ in a constant only.
    everything = [s for s in everything if not any(f"s8x{count}" in s.name for count in (4, 5))]
    cubins = compile_all(everything, arch)
    assert all(cubin.startswith(b"\x7fELF") for cubin in cubins), nvrtc_version()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("family", ["gaussian", "complex"])
def test_the_extended_residual_sees_the_rounding_of_b(device, family, transposed):
    scaled = scaled_window(20, family, device)
    dense = scaled.rows[:, None] * scaled.matrix * scaled.columns
    dense = dense.T if transposed else dense
    x = make(family, 20, device, seed=1)[:1]
    b = x @ dense.T
    residual, magnitudes = extended_residual(Passes(), scaled, 1.0, x, b, transposed)
    for i, row in enumerate(dense.tolist()):
        exact = Fraction(b[0, i].item().real) - sum(
            Fraction(a.real) * Fraction(v.real) - Fraction(a.imag) * Fraction(v.imag)
            for a, v in zip(row, x[0].tolist(), strict=True)
        )
        assert abs(residual[0, i].item().real - exact) <= 2.0**-68 * float(magnitudes[0, i])


@pytest.mark.parametrize("family", ["gaussian", "complex"])
def test_the_checksum_rides_in_a_residual(kernel_device, family):
    scaled = scaled_window(301, family, kernel_device)
    a, fused = scaled.matrix, GpuPasses(0, family == "complex")
    before, plain = Passes().checksum(a), fused.multiply_accurately(scaled, a[:1], False)
    *riding, checksum = fused.checking_product(scaled, a[:1])
    torch.testing.assert_close(tuple(riding), plain, rtol=0, atol=0)
    assert torch.equal(checksum, before)
    a[7, 5] += 1
    assert (fused.checksum(a) != before).sum() == 1


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("family", ["gaussian", "complex"])
def test_rough_magnitudes_have_two_digits(device, family, transposed):
    scaled, x = scaled_window(200, family, device), make(family, 200, device, seed=1)[:40]
    exact, rough = (
        Passes().multiply_accurately(scaled, x, transposed, each) for each in (False, True)
    )
    assert torch.equal(exact[0], rough[0])
    torch.testing.assert_close(rough[1], exact[1], rtol=0.01, atol=0)
