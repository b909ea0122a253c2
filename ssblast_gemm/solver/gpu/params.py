"""The mirrors of the kernels' argument structs. Each field's place is checked in every build."""

from ctypes import Structure, c_double, c_float, c_int, c_longlong, c_void_p

import torch

from ssblast_gemm.runtime import struct_of
from ssblast_gemm.solver.matrix.survey import Survey
from ssblast_gemm.solver.planning.costs import MOST_PROGRAM_VECTORS
from ssblast_gemm.solver.refine.refined import Columns
from ssblast_gemm.solver.status import Limits, Pace


def addresses(*tensors: torch.Tensor | None) -> list[int]:
    """Returns the tensors' addresses, with 0 for None."""
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


ScanParams = struct_of(
    "ScanParams",
    (c_void_p, "matrix weights found scales"),
    (c_longlong, "pitch"),
    (c_int, "n width neighbors largest_exponent"),
)
DiagonalScaleParams = struct_of(
    "DiagonalScaleParams",
    (c_void_p, "matrix exponents found"),
    (c_longlong, "stride"),
    (c_int, "n largest_exponent"),
)
SurveyParams = struct_of(
    "SurveyParams",
    (c_void_p, "matrix row_scale column_scale work found exponents summary"),
    (c_longlong, "pitch work_pitch"),
    (c_int, "n first_row rows"),
)
TransposeParams = struct_of(
    "TransposeParams",
    (c_void_p, "matrix row_scale column_scale places work"),
    (c_longlong, "pitch work_pitch"),
    (c_int, "rows n"),
)
BalanceParams = struct_of(
    "BalanceParams",
    (c_void_p, "matrix row_scale rows columns exponents scales"),
    (c_longlong, "pitch"),
    (c_int, "n"),
)
AsymmetryParams = struct_of(
    "AsymmetryParams", (c_void_p, "matrix weights largest"), (c_longlong, "pitch"), (c_int, "n")
)
ProductParams = struct_of(
    "ProductParams",
    (c_void_p, "matrix vectors input_scale output_scale products magnitudes weights checksums"),
    (c_longlong, "pitch"),
    (c_int, "inputs outputs count"),
    (c_void_p, "demand"),
)
ScratchParams = struct_of("ScratchParams", (c_void_p, "words"), (c_int, "rows count"))
PaddingParams = struct_of("PaddingParams", (c_void_p, "work"), (c_int, "n size"))
EvidenceParams = struct_of(
    "EvidenceParams",
    (c_void_p, "work order row_sums alarm evidence"),
    (c_longlong, "work_pitch"),
    (c_int, "end last_row"),
)
PanelParams = struct_of(
    "PanelParams",
    (c_void_p, "corner columns moves mailbox shortlist alarm"),
    (c_longlong, "work_pitch"),
    (c_int, "column_pitch rows"),
    (c_float, "multiplier_limit"),
)
RowArray = struct_of(
    "RowArray",
    (c_void_p, "words"),
    (c_longlong, "row_stride"),
    (c_int, "word_stride width blocked end_block"),
)
SwapParams = struct_of("SwapParams", (c_void_p, "moves"), (RowArray * 6, "arrays"))
DiagonalParams = struct_of(
    "DiagonalParams",
    (c_void_p, "corner alarm"),
    (c_longlong, "work_pitch"),
    (c_float, "multiplier_limit"),
)
Packed = struct_of(
    "Packed",
    (c_void_p, "codes scales"),
    (c_int, "pitch scale_pitch first_row earlier_panels"),
    (c_float, "outer_scale"),
)
BorderParams = struct_of(
    "BorderParams",
    (c_void_p, "corner beside columns alarm"),
    (c_longlong, "corner_pitch work_pitch"),
    (c_int, "column_pitch upper_tiles method"),
    (c_float, "multiplier_limit"),
    (Packed, "lower upper"),
)
DigitRowsParams = struct_of(
    "DigitRowsParams",
    (c_void_p, "matrix row_scale column_scale codes scales"),
    (c_longlong, "pitch"),
    (c_int, "rows width depth"),
)
InvertParams = struct_of(
    "InvertParams", (c_void_p, "work inverses order kept_order"), (c_longlong, "work_pitch")
)
SubstituteParams = struct_of(
    "SubstituteParams",
    (c_void_p, "work inverses order input output progress"),
    (c_longlong, "work_pitch"),
    (c_int, "n panels columns"),
    (c_void_p, "demand"),
)
ScaleParams = struct_of(
    "ScaleParams", (c_void_p, "input output exponents shifts largest"), (c_int, "n")
)
KrylovParams = struct_of(
    "KrylovParams",
    (c_void_p, "basis directions coefficients triangle input direction output aims progress"),
    (c_int, "n room steps"),
)
MeasureParams = struct_of(
    "MeasureParams",
    (c_void_p, "residual solution correction right_side magnitudes"),
    (c_void_p, "row_exponents column_exponents found"),
    (c_int, "n lowest_row highest_column"),
)
#: The limits that the device needs come first in the table, and end with the two counts of steps.
_DEVICE_LIMITS = Limits._fields[: Limits._fields.index("most_steps") + 1]
LimitsParams = struct_of(
    "Limits", (c_double, " ".join(_DEVICE_LIMITS[:-2])), (c_int, " ".join(_DEVICE_LIMITS[-2:]))
)
PaceParams = struct_of("Pace", (c_double, " ".join(Pace._fields)))
Column = struct_of(
    "Column",
    (c_double, " ".join([*Columns._fields, "log_estimate"])),
    (c_int, "phase steps in_cycle setback is_accepted is_estimated chosen_row span code _padding"),
)
Reading = struct_of(
    "Reading",
    (c_double * len(Survey._fields), "survey"),
    (c_double, "asymmetry"),
    (Column * MOST_PROGRAM_VECTORS, "columns"),
)
Demand = struct_of("Demand", (c_int, "solves products estimates"))
Places = struct_of(
    "Places",
    (c_longlong, "columns history demand progress request operand product magnitudes"),
    (c_longlong, "candidate doubts sizes basis directions coefficients triangle aims reductions"),
    (c_longlong, "curvature"),
)
RefinementParams = struct_of(
    "RefinementParams",
    (c_void_p, "arena b probe scaled x shifts row_exponents column_exponents"),
    (c_void_p, "survey asymmetry work reading checksums earlier_checksums"),
    (c_double, "norm given_norm"),
    (c_int, "lowest_row highest_column column_span"),
    (c_double, "inverse_norm probe_largest roundoff aim band_terms rounding_asymmetry"),
    (Places, "places"),
    (PaceParams, "pace"),
    (LimitsParams, "limits"),
    (c_int, "band_bits largest_exponent work_pitch is_work_wide"),
    (c_int, "n room splits progress_words stage"),
    (c_int, "has_probe is_transposed is_exact is_plain checks_definiteness most_steps grace look"),
)


def limits_params(limits: Limits) -> Structure:
    return LimitsParams(*limits[: len(_DEVICE_LIMITS)])
