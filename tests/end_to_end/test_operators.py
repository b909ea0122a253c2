"""``solve`` and ``solve_ex`` under torch.compile and torch.export, and on meta tensors."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import ssblast_gemm as sg
from ssblast_gemm import linalg

CALLS = {"solve": sg.solve, "solve_ex": lambda a, b: sg.solve_ex(a, b)[0]}


def system(device, a_shape, b_shape, dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(s, dtype=dtype, device=device).requires_grad_() for s in (a_shape, b_shape)]


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    ("a_shape", "b_shape", "dtype"),
    [((9, 9), (9,), torch.float64), ((2, 9, 9), (3, 1, 9, 2), torch.complex128)],
)
def test_a_full_graph_has_gradients(device, name, a_shape, b_shape, dtype):
    torch.compiler.reset()
    inputs = system(device, a_shape, b_shape, dtype)
    compiled = torch.compile(
        lambda a, b: CALLS[name](a, b).abs().sum(),
        fullgraph=True,
        dynamic=True,
        backend="aot_eager",
    )
    ours, theirs = compiled(*inputs), torch.linalg.solve(*inputs).abs().sum()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(each, inputs) for each in (ours, theirs)))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    class Model(torch.nn.Module):
        def forward(self, a, b):
            return sg.solve(a, b, precision="fp32"), *sg.solve_ex(a @ a.T, b, assume_a="pos")

    a, b = system("cpu", (6, 6), (6,))
    exported = torch.export.export(Model(), (a, b), strict=strict)
    assert "ssblast_gemm.solve_ex" in str(exported.graph)
    torch.testing.assert_close(exported.module()(2 * a, b), Model()(2 * a, b))


def test_a_compiled_solve_still_raises_and_reports():
    torch.compiler.reset()
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        torch.compile(sg.solve, fullgraph=True, backend="eager")(torch.zeros(3, 3), torch.ones(3))
    described = torch.compile(lambda a: sg.solve(a, a, return_report=True), backend="eager")
    assert described(torch.eye(3))[1].precision == "fp64"


def test_meta_tensors():
    a, b = torch.empty(4, 5, 5, device="meta"), torch.empty(2, 1, 5, 3, device="meta")
    x, info = sg.solve_ex(a, b)
    assert (x.shape, x.dtype, x.is_meta) == ((2, 4, 5, 3), torch.float64, True)
    assert (info.shape, info.dtype) == ((2, 4), torch.int32)
    assert sg.solve(a, b[0, 0, :, 0]).shape == (4, 5)
    with pytest.raises(ValueError, match="must be square"):
        sg.solve(a[..., :4], b)


RECORDERS = {
    "trace": lambda call, inputs: torch.jit.trace(call, inputs, check_trace=False),
    "make_fx": lambda call, inputs: make_fx(call)(*inputs),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("recorder", RECORDERS)
class TestRecordingOnRealTensors:
    @pytest.mark.parametrize("name", CALLS)
    def test_a_solve_follows_new_inputs(self, device, recorder, name):
        a, b = (each.detach() for each in system(device, (9, 9), (9,)))
        graph = RECORDERS[recorder](lambda a, b: CALLS[name](a, b), (a, b))
        torch.testing.assert_close(graph(a.T, b + 1), torch.linalg.solve(a.T, b + 1))

    def test_a_product_follows_new_inputs(self, device, recorder):
        a = torch.ones(32, 32, dtype=torch.float16, device=device)
        graph = RECORDERS[recorder](lambda a: sg.gemm(a, a), (a,))
        assert (graph(2 * a) == 128).all()

    def test_any_other_call_is_refused(self, device, recorder):
        a, b = (each.detach() for each in system(device, (9, 9), (9,)))
        factors = sg.factorize(a)
        for call in (
            lambda b: factors.solve(b),
            lambda b: sg.lstsq(a, b),
            lambda b: linalg.solve(a, b),
        ):
            with pytest.raises(RuntimeError, match="would keep its result as a constant"):
                RECORDERS[recorder](call, (b,))
