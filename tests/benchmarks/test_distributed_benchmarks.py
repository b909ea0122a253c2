import pytest
import torch

from benchmarks import by_rows, distributed_estimate
from ssblast_gemm.solver.planning.shares import Share


@pytest.mark.parametrize("family", by_rows.FAMILIES)
def test_a_matrix_does_not_depend_on_how_it_is_cut(family):
    whole = by_rows.make_rows(family, 700, range(700), "cpu")
    parts = [by_rows.make_rows(family, 700, own, "cpu") for own in (range(90), range(90, 700))]
    assert torch.equal(torch.cat(parts), whole)


def test_a_broadcast_is_hidden_only_while_an_update_lasts():
    share = Share((range(400), range(400, 800)), 0, 4, 4)
    own = [("received", "sent", 1.0), ("sent", "expected", 10.0), ("expected", "received", 10.0)]

    def seconds(transfer):
        return distributed_estimate.play(share, own * 100, [transfer] * 200, 2, (1.0, 0.0))

    assert seconds(0) == pytest.approx(100 * 21, rel=0.01)
    assert seconds(5) == pytest.approx(seconds(0), rel=0.01)
    assert seconds(50) == pytest.approx(200 * 51, rel=0.01)
