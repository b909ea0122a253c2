"""Products on small integers, which every kernel must get exactly right, in hostile memory."""

import torch

from ssblast_gemm.gemm.backend.prepared import prepare_gemm
from ssblast_gemm.gemm.backend.windows import WindowedGemm
from ssblast_gemm.gemm.descriptors.operands import Operand, Output, Scale
from ssblast_gemm.gemm.descriptors.records import GemmDesc
from ssblast_gemm.gemm.frontend.launch import launch_gemm
from ssblast_gemm.gemm.selection.cost_model import Limits
from ssblast_gemm.gemm.selection.targets import device_target
from ssblast_gemm.gemm.tuning.trial import TORCH_TYPES, operand_types
from ssblast_gemm.runtime import current_stream

GUARD = 77
#: A shape, and windows of it: inside, thin in each direction, and up to its ragged edges.
WINDOWED_SHAPE = 430, 404, 700
WINDOWS = (
    (range(32, 256), range(64, 352), range(256, 640)),
    (range(128, 192), range(128, 404), range(512)),
    (range(192, 430), range(64), range(512, 700)),
)
_MARGIN = 8


def window(values, dtype, device):
    """The values amid NaN (or, for integers, nonzero) bytes that no kernel may use."""
    rows, k = values.shape
    shape = (rows + 2, (k + 47) // 16 * 16 * dtype.itemsize)
    buffer = torch.full(shape, 0xFF, dtype=torch.uint8, device=device).view(dtype)
    return buffer[1:-1, 16 : 16 + k].copy_(values.to(dtype))


class Matrix:
    """An operand and its exact values. `scale` is None, "one", "row", "block" or "block by row"."""

    def __init__(self, values, dtype, device, scale=None, low=None):
        rows, k = values.shape
        self.planes = [window(plane, dtype, device) for plane in (values, low) if plane is not None]
        self.high = self.planes[0].cpu().double()
        self.low = torch.zeros_like(self.high) if low is None else self.planes[1].cpu().double()
        scale_of = Scale()
        if scale is not None:
            blocks = -(-k // 128) if scale.startswith("block") else 1
            factors = torch.randint(-1, 2, (1 if scale == "one" else rows, blocks)).exp2()
            self.high *= factors.repeat_interleave(128, 1)[:, :k] if blocks > 1 else factors
            self.scales = factors.to(device)
            strides = {
                "one": (0, 0),
                "row": (1, 0),
                "block": (1, rows),
                "block by row": (blocks, 1),
            }
            if scale == "block":
                self.scales = self.scales.T.contiguous()
            scale_of = Scale(self.scales.data_ptr(), *strides[scale])
        pitch = self.planes[0].stride(0) * dtype.itemsize
        addresses = [plane.data_ptr() for plane in self.planes]
        self.operand = Operand(addresses[0], pitch, scale_of, *addresses[1:])

    @classmethod
    def of_integers(cls, rows, k, dtype, device, scale, two_planes):
        values, low = torch.randint(0 if dtype == torch.uint8 else -3, 4, (2, rows, k)).float()
        return cls(values, dtype, device, scale, low / 8 if two_planes else None)


class Product:
    """`layout` is that of C: "aligned", "unaligned" or "transposed"."""

    def __init__(
        self,
        device,
        dtype,
        m,
        n,
        k,
        *,
        out=None,
        alpha=1,
        beta=0,
        scales=(None, None),
        layout="aligned",
    ):
        torch.manual_seed(m + n + k)
        self.alpha, self.beta = alpha, beta
        self.a, self.b = (
            Matrix.of_integers(rows, k, element, device, scale, dtype == "f16x2")
            for rows, element, scale in zip((m, n), operand_types(dtype), scales, strict=True)
        )
        out = out or ("s32" if dtype in ("s8", "u8") else "f32")
        rows, columns = (n, m) if layout == "transposed" else (m, n)
        skew = layout == "unaligned"
        shape = (rows + 2, -(-columns // _MARGIN) * _MARGIN + 2 * _MARGIN + skew)
        self._buffer = torch.empty(shape, dtype=TORCH_TYPES[out], device=device)
        self.c = self._buffer[1:-1, _MARGIN : _MARGIN + columns]
        if layout == "transposed":
            self.c = self.c.T
        self.whole = range(m), range(n), range(k)
        self._before = torch.randint(-9, 10, (m, n)).double()
        self.output = Output(self.c.data_ptr(), *self.c.stride(), out)
        self.desc = GemmDesc.of(dtype, m, n, k, self.a.operand, self.b.operand, self.output, beta)

    def exact(self, window=None):
        rows, columns, inner = (slice(r.start, r.stop) for r in window or self.whole)
        a_high, a_low = self.a.high[rows, inner], self.a.low[rows, inner]
        b_high, b_low = self.b.high[columns, inner], self.b.low[columns, inner]
        product = a_high @ b_high.T + a_low @ b_high.T + a_high @ b_low.T
        if self.desc.dtype == "f16x2" and device_target(0).family == "simt":
            product += a_low @ b_low.T  # It adds the planes before it multiplies.
        result = self._before.clone()
        result[rows, columns] = self.alpha * product + self.beta * result[rows, columns]
        return result

    def run(self, spec=None, *, window=None, **options):
        """Runs the given launch, or else the library's choice, and returns the kernel's name."""
        self._buffer.fill_(GUARD)
        unread = torch.nan if self.c.is_floating_point() else GUARD
        self.c.copy_(self._before) if self.beta else self.c.fill_(unread)
        arguments = self.a.operand, self.b.operand, self.output, self.alpha, self.beta
        if options.get("overlap") and self.c.is_cuda:
            torch.cuda.synchronize()  # It would not wait for C to be filled.
        if window:
            windowed = WindowedGemm(0, device_target(0), self.desc, *arguments)
            prepared = windowed.prepare(*window, **options)
        elif spec:
            limits = Limits(workspace=True, **options)
            prepared = prepare_gemm(0, device_target(0), spec, self.desc, limits, *arguments)
        else:
            return launch_gemm(0, current_stream(0), *self.desc[:4], *arguments, **options)
        prepared.launch(current_stream(0))
        return prepared.name

    def check(self, spec=None, **options):
        name = self.run(spec, **options)
        result = self.c.cpu().clone()
        wrong = (result != self.exact(options.get("window")).to(result.dtype)).nonzero()
        assert len(wrong) == 0, (
            f"{name}, {spec}: {len(wrong)} wrong, from {wrong[0].tolist()} to {wrong[-1].tolist()}"
        )
        self.c.fill_(GUARD)
        assert (self._buffer == GUARD).all(), f"{name}, {spec} wrote outside C"
        return name
