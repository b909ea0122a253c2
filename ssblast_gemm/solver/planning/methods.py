"""The table of the methods by which a matrix is factored."""

from typing import NamedTuple


class Method(NamedTuple):
    """A way to factor. A new one is a row here, and its panel in the blocked algorithm."""

    #: As reports give it.
    name: str
    #: Whether each panel searches its rows for pivots.
    searches: bool = False
    #: Whether U follows from L, so that only the lower triangle is updated and pivots are positive.
    is_hermitian: bool = False
    #: Whether the diagonal is first raised by about the norm of the rounding errors.
    shifts: bool = False
    #: The method's number in kernels/border.cuh; None if only a library has the method.
    border: int | None = None


LU = Method("LU", searches=True, border=0)
UNPIVOTED_LU = Method("LU without pivoting", border=1)
CHOLESKY = Method("Cholesky", is_hermitian=True, border=2)
SHIFTED_CHOLESKY = Method("shifted Cholesky", is_hermitian=True, shifts=True, border=2)
QR = Method("QR")
#: For least squares.
GRAM = Method("Cholesky of the Gram matrix", is_hermitian=True)
SHIFTED_GRAM = Method("shifted Cholesky of the Gram matrix", is_hermitian=True, shifts=True)
SKETCH = Method("QR of a sketch")
