import os

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import LinAlgWarning

import ssblast_gemm
from ssblast_gemm import gaussian_logpdf, linalg
from tests.support.systems import M, V, assert_contract, normal, positive_definite

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax = pytest.importorskip("jax", minversion="0.8")
jnp = jax.numpy


@pytest.fixture(autouse=True)
def on_device(device):
    with jax.enable_x64(True), jax.default_device(jax.devices(device)[0]):
        yield


@pytest.mark.parametrize("n", [20, 1300])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_arrays_come_back_on_their_device(transform, n):
    a, b = normal(n, n), normal(n, seed=2)
    x = transform(linalg.solve)(jnp.asarray(a), jnp.asarray(b))
    assert x.device == jnp.asarray(a).device
    assert_contract(a, np.asarray(x), b)


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_derivatives_are_those_of_jax(derivative, transposed, is_complex):
    def slope(solve):
        def loss(a, b):
            return (abs(solve(a * phase, b)) ** 2).sum()

        return jax.jit(derivative(loss, (0, 1)))(normal(5, 5), normal(5, seed=2))

    phase = np.exp(1j * normal(5, 5, seed=3)) if is_complex else 1
    ours = slope(lambda a, b: linalg.solve(a, b, transposed=transposed))
    theirs = slope(lambda a, b: jnp.linalg.solve(a.T if transposed else a, b))
    for found, expected in zip(ours, theirs, strict=True):
        assert_allclose(found, expected, rtol=1e-9)


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
def test_vmap(axes):
    a, b = normal(4, 4, 4), normal(4, 4, seed=2)
    a, b = (each[0] if axis is None else each for each, axis in zip((a, b), axes, strict=True))
    expected = jax.vmap(jnp.linalg.solve, axes)(a, b)
    assert_allclose(jax.vmap(linalg.solve, axes)(a, b), expected, rtol=1e-11)


@pytest.mark.parametrize(
    ("a", "b"),
    [([[2**24 + 1, 2**24], [1, 2]], [1, 5]), (np.float32(M), [6, 9]), (3.0, V), (3.0, 2.0)],
)
def test_jit_changes_neither_type_nor_shape(a, b):
    a, b = jnp.asarray(a), jnp.asarray(b)
    np.testing.assert_array_equal(jax.jit(linalg.solve)(a, b), linalg.solve(a, b), strict=True)


def test_none_is_no_right_hand_side():
    with pytest.raises(ValueError, match="None"):
        jax.jit(linalg.solve)(M, None)


def test_an_array_on_several_devices_is_refused(monkeypatch):
    a = jnp.asarray(M)
    monkeypatch.setattr(type(a), "devices", lambda _: {0, 1})
    with pytest.raises(ValueError, match=r"a is on 2 devices.*device_put"):
        linalg.solve(a, V)


def test_one_triangle_is_read_under_jit():
    a = positive_definite(12)
    inverse = jax.jit(lambda a: linalg.inv(a, assume_a="pos"))(np.triu(a))
    assert_allclose(inverse @ a, np.eye(12), atol=1e-13)


FUNCTIONS = {
    "cholesky": lambda a, b: linalg.cholesky(a) @ b,
    "solve_triangular": lambda a, b: linalg.solve_triangular(a, b, 2, True, unit_diagonal=True),
    "cho_solve": lambda a, b: linalg.cho_solve((a, False), b),
    "lu_solve": lambda a, b: linalg.lu_solve(linalg.lu_factor(a[::-1]), b, 2),
    "lstsq": lambda a, b: sum(linalg.lstsq(a[:, :2], b)[:2]),
    "det": lambda a, b: linalg.det(a * b),
    "slogdet": lambda a, b: sum(linalg.slogdet(a * b)),
    "logpdf": lambda a, b: gaussian_logpdf(a.real, b.real),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_keeps_its_values_and_has_two_derivatives(name):
    a, change = positive_definite(4, True), normal(4, 4, is_complex=True, seed=3)
    b, step = normal(4, is_complex=True), 1e-4

    def loss(t):
        x = FUNCTIONS[name](a + t**2 * (change @ change.conj().T), b + t)
        return (x.real**2 + x.imag).sum()

    found = jax.jit(lambda t: jax.jvp(jax.value_and_grad(loss), (t,), (1.0,)))(0.5)
    before, at, after = (loss(0.5 + each) for each in (-step, 0, step))
    slope, curvature = (after - before) / (2 * step), (after - 2 * at + before) / step**2
    assert_allclose(found[0][0], at, rtol=1e-12)
    assert_allclose([found[0][1], *found[1]], [slope, slope, curvature], rtol=1e-4)


def test_the_gradient_of_a_singular_determinant_is_its_cofactors():
    assert_allclose(jax.grad(linalg.det)(jnp.array([[1.0, 2], [2, 4]])), [[4, -2], [-2, 1]])


@pytest.mark.parametrize("names", [("lu_factor", "lu_solve"), ("cho_factor", "cho_solve")])
def test_factors_are_reused_in_scan(names):
    factor, solve = (getattr(linalg, name) for name in names)
    a, b = jnp.asarray(positive_definite(5)), jnp.asarray(normal(5))

    def carried(factors):
        return jax.lax.scan(lambda c, _: ((c[0], solve(*c)), None), (factors, b), length=3)[0][1]

    eager, expected = factor(a), np.linalg.matrix_power(np.linalg.inv(a), 3) @ b
    closed = jax.lax.scan(lambda x, _: (solve(eager, x), None), b, length=3)[0]
    for x in (closed, jax.jit(carried)(eager), jax.jit(lambda a: carried(factor(a)))(a)):
        assert_allclose(x, expected, rtol=1e-11)


@pytest.mark.parametrize("bad", [0, np.nan])
@pytest.mark.parametrize(
    "function",
    [
        lambda a: linalg.solve(a, V),
        lambda a: linalg.solve_triangular(a, V),
        lambda a: linalg.lu_factor(a)[0],
        lambda a: gaussian_logpdf(a, V),
        lambda a: linalg.slogdet(a / a[0, 0])[1],
        lambda a: linalg.lstsq(a / a[0, 0], V)[0],
        linalg.inv,
        linalg.cholesky,
    ],
)
def test_a_member_that_fails_gets_nan_and_a_warning(function, bad):
    a = np.array([np.eye(2), np.eye(2) * bad])
    with pytest.warns(linalg.LinAlgWarning, match="member 1: .* NaN"):
        x = np.asarray(jax.jit(jax.vmap(function))(a))
    assert np.isfinite(x[0]).all() and np.isnan(x[1]).all()


def test_the_top_level_solve_says_where_to_go():
    with pytest.raises(TypeError, match=r"ssblast_gemm\.linalg\.solve"):
        jax.jit(ssblast_gemm.solve)(M, V)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_without_64_bit_mode_x_is_float32(transform):
    with jax.enable_x64(False):
        x = transform(linalg.solve)(jnp.asarray(M), V)
    assert x.dtype == np.float32 and x.tolist() == [1, 2]


def test_strict_promotion_changes_nothing():
    a, b = jnp.array(M, jnp.float32), jnp.array([6, 8])
    with jax.numpy_dtype_promotion("strict"):
        assert_allclose(jax.jit(linalg.solve)(a, b), [1, 2], rtol=1e-7)
        assert_allclose(jax.jit(linalg.inv)(a.astype(int)), np.linalg.inv(M), rtol=1e-7)
        gradient = jax.grad(lambda a: linalg.solve(a, b).sum())(a)
    assert_allclose(gradient, [[-0.1, -0.2], [-0.3, -0.6]], rtol=1e-6)


@pytest.mark.parametrize("is_complex", [False, True])
def test_a_float64_constant_is_not_rounded_under_jit(is_complex):
    unit = 1j if is_complex else 1
    with jax.enable_x64(False):
        a, b = np.array([[1, 1], [1, 1 + 1e-9]]) * unit, jnp.array([1.0, 2.0])
        assert_allclose(jax.jit(lambda b: linalg.solve(a, b))(b), linalg.solve(a, b), rtol=1e-7)
        a, b = jnp.array([[1, 1], [1, 1 + 2.0**-20]]), np.array([1, 1 + 1e-8]) * unit
        assert_allclose(jax.jit(lambda a: linalg.solve(a, b))(a), linalg.solve(a, b), rtol=1e-7)


@pytest.mark.parametrize(
    "traced",
    [jax.jit, jax.checkpoint, lambda f: lambda b: jax.lax.map(f, b[None])[0]],
    ids=["jit", "checkpoint", "scan"],
)
@pytest.mark.parametrize(
    ("function", "gradient"),
    [
        (lambda b: linalg.solve(M, b).sum(), [0.1, 0.3]),
        (lambda b: linalg.lstsq(M, b)[0].sum(), [0.1, 0.3]),
        (lambda b: linalg.solve_triangular(M, b).sum(), [0.25, 0.25]),
        (lambda b: gaussian_logpdf(np.diag([2.0, 4.0]), b), [-3, -2]),
    ],
)
def test_the_gradient_of_a_traced_function_with_a_numpy_constant(traced, function, gradient):
    assert_allclose(jax.grad(traced(function))(jnp.asarray(V, float)), gradient, rtol=1e-14)


def test_lstsq_does_not_round_a_float64_constant_under_jit():
    a = np.array([[1, 1], [1, 1 + 2.0**-30], [0, 0]])
    with jax.enable_x64(False):
        b = jnp.array([1.0, 2.0, 3.0])
        x, _, rank, _ = jax.jit(lambda b: linalg.lstsq(a, b))(b)
        gradient = jax.grad(lambda b: linalg.lstsq(a, b)[0][1])(b)
    assert rank == 2
    assert_allclose(x, [1 - 2**30, 2**30], rtol=1e-5)
    assert_allclose(gradient, [-(2**30), 2**30, 0], rtol=1e-5)


def test_constant_pivots_are_checked_under_jit():
    with pytest.raises(ValueError, match="torch's counts from 1"):
        jax.jit(lambda b: linalg.lu_solve((M, np.array([1, 2])), b))(V)


def test_a_right_hand_side_that_fails_in_lstsq_spoils_no_other():
    a, b = np.eye(3, 2) * 1e-300, np.array([[1.0, 2, 3], [1e30, 0, 0], [np.nan, 0, 0]])
    with pytest.warns(linalg.LinAlgWarning, match="NaN"):
        x, _, rank, _ = jax.tree.map(np.asarray, jax.jit(jax.vmap(linalg.lstsq, (None, 0)))(a, b))
    assert_allclose(x, [[1e300, 2e300], [np.nan] * 2, [np.nan] * 2], rtol=1e-15)
    assert rank[0] == 2


@pytest.mark.parametrize("a", [[[3, 6], [1, 2 + 1e-13]], [[3e-12, 1e-12], [1, 2]]])
def test_a_second_derivative_of_det_that_the_inverse_cannot_give_has_a_warning(a):
    with pytest.warns(LinAlgWarning, match="derivative of det may be inaccurate"):
        jax.block_until_ready(jax.hessian(linalg.det)(jnp.array(a)))
