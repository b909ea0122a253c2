import gzip
import io
import os
import pickle
import struct
import sys
import threading
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_array_equal

from ssblast_gemm.cli.files import FileError, Request, read_operand

M = np.array([[4.0, 1], [2, 3]])
V = np.array([6.0, 8])


def saved(save, *arguments, **options):
    file = io.BytesIO()
    save(file, *arguments, **options)
    return file.getvalue()


def npy_header(shape):
    header = {"descr": "<f8", "fortran_order": False, "shape": shape}
    return saved(np.lib.format.write_array_header_1_0, header)


def zipped(**members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(f"{name}.npy", content)
    return file.getvalue()


def matlab_73(fill):
    """MATLAB's 7.3 layout: its own header in the user block of an HDF5 file."""
    file = io.BytesIO()
    with h5py.File(file, "w", userblock_size=512) as hdf5:
        fill(hdf5).attrs["MATLAB_class"] = np.bytes_("double")
    file.seek(0)
    file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    return file.getvalue()


def sparse_73(hdf5):
    group, compressed = hdf5.create_group("K"), scipy.sparse.csc_array(M)
    group.attrs["MATLAB_sparse"] = np.uint64(2)
    group["data"] = compressed.data
    group["ir"] = compressed.indices.astype(np.uint64)
    group["jc"] = compressed.indptr.astype(np.uint64)
    return group


FILES_OF_M = {
    "plain.npy": saved(np.save, M),
    "fortran.npy": saved(np.save, np.asfortranarray(M)),
    "big-endian-integers.NPY": saved(np.save, M.astype(">i2")),
    "half.npy.gz": gzip.compress(saved(np.save, M.astype(np.float16))),
    "unnamed.npz": saved(np.savez, M),
    "system.npz": saved(np.savez_compressed, b=V, A=M),
    "lower-case.npz": saved(np.savez, a=M, B=V),
    "sparse.npz": saved(scipy.sparse.save_npz, scipy.sparse.csr_array(M)),
    "system.mat": saved(scipy.io.savemat, {"A": M, "b": V}, do_compression=True),
    "other-name.npz": saved(np.savez, K=M, b=V),
    "with-text.mat": saved(scipy.io.savemat, {"K": M, "title": "stiffness"}),
    "sparse.mat": saved(scipy.io.savemat, {"K": scipy.sparse.csc_array(M)}),
    "struct.mat": saved(
        scipy.io.savemat, {"Problem": {"name": "x", "id": 7, "A": scipy.sparse.csc_array(M)}}
    ),
    "version-4.MAT": saved(scipy.io.savemat, {"K": M}, format="4"),
    "ascii.mat": b"   4.0000000e+00   1.0000000e+00\n   2.0000000e+00   3.0000000e+00\n",
    "version-73.mat": matlab_73(lambda hdf5: hdf5.create_dataset("K", data=M.T)),
    "sparse-73.mat": matlab_73(sparse_73),
}


@pytest.mark.parametrize("name", FILES_OF_M)
def test_formats(read, name):
    a = read(FILES_OF_M[name], name)
    assert_array_equal(a, M, strict=True)


@pytest.mark.parametrize("name", [name for name in FILES_OF_M if name != "ascii.mat"])
def test_truncated_files_are_refused(read, name):
    content = FILES_OF_M[name]
    with pytest.raises(FileError):
        read(content[: len(content) * 2 // 3], name)


def element(kind, content):
    """A data element of a version 5 .mat file."""
    return struct.pack("<II", kind, len(content)) + content + bytes(-len(content) % 8)


def mat_array(matlab_class, name, *parts, shape=(1, 1)):
    flags = element(6, struct.pack("<II", matlab_class, 0))
    dimensions = element(5, struct.pack("<ii", *shape)) if shape else b""
    return element(14, flags + dimensions + element(1, name) + b"".join(parts))


def string_object(name):
    handle = mat_array(13, b"", element(6, bytes(4)))
    return mat_array(17, name, element(1, b"MCOS"), element(1, b"string"), handle, shape=None)


@pytest.mark.parametrize("in_struct", [False, True])
def test_matlab_objects_beside_the_matrix(read, in_struct):
    def matrix(name):
        return mat_array(6, name, element(9, M.tobytes("F")), shape=(2, 2))

    content = string_object(b"title") + string_object(b"unit") + matrix(b"K")
    if in_struct:
        names = struct.pack("<HHi", 5, 4, 8) + element(1, b"title\0\0\0K\0\0\0\0\0\0\0")
        content = mat_array(2, b"model", names, string_object(b""), matrix(b""))
    workspace = mat_array(9, b"", element(2, bytes(1)))
    header = b"MATLAB 5.0 MAT-file".ljust(124) + b"\0\1IM"
    assert_array_equal(read(header + content + workspace), M)


def test_the_hdf5_file_of_matlab_74():
    path = Path(scipy.io.matlab.__file__).parent / "tests" / "data" / "testhdf5_7.4_GLNX86.mat"
    if not path.exists():
        pytest.skip("SciPy was installed without its test data")
    assert_array_equal(read_operand(str(path), Request(rows=9)), np.pi / 4 * np.arange(9))


def test_complex_values(read):
    z = M + 1j * M.T
    pairs = np.ascontiguousarray(z.T, np.complex64).view([("real", "f4"), ("imag", "f4")])
    assert_array_equal(read(saved(np.save, z)), z)
    assert_array_equal(read(saved(scipy.io.savemat, {"Z": z})), z)
    assert_array_equal(read(matlab_73(lambda hdf5: hdf5.create_dataset("Z", data=pairs))), z)


@pytest.mark.parametrize("name", ["system.npz", "lower-case.npz", "system.mat"])
def test_b_comes_from_the_same_file_as_a_vector(read, name):
    assert_array_equal(read(FILES_OF_M[name], name, rows=2), V, strict=True)


@pytest.mark.parametrize("save", [lambda f, arrays: np.savez(f, **arrays), scipy.io.savemat])
def test_a_variable_is_named_after_a_colon(tmp_path, save):
    path = tmp_path / "model"
    path.write_bytes(saved(save, {"K": M, "M": 2 * M}))
    assert_array_equal(read_operand(f"{path}:M", Request()), 2 * M)
    with pytest.raises(FileError, match=r"cannot tell which of K, M is A.*FILE:K"):
        read_operand(str(path), Request())
    with pytest.raises(FileError, match="no numeric array named 'C'; the file holds K, M"):
        read_operand(f"{path}:C", Request())


class _MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_is_unpickled(read, tmp_path):
    witness = _MakesFolder(tmp_path / "unpickled")
    objects = np.array([[witness]])
    for content in (
        pickle.dumps(witness),
        saved(np.save, objects),
        saved(np.savez, A=objects),
        saved(np.savez, format=objects, shape=objects, data=objects),
    ):
        with pytest.raises(FileError, match="pickle"):
            read(content, "A.npy")
    assert not os.path.exists(witness.path)


HUGE = (10**8, 10**8)
HUGE_SPARSE = scipy.sparse.csc_array((2 * 10**9, 10**4))


@pytest.mark.parametrize(
    "content",
    [
        npy_header(HUGE),
        zipped(A=npy_header(HUGE)),
        zipped(data=npy_header(HUGE), format=b"", shape=b""),
        saved(scipy.sparse.save_npz, HUGE_SPARSE),
        saved(scipy.io.savemat, {"A": HUGE_SPARSE}),
        matlab_73(lambda hdf5: hdf5.create_dataset("A", HUGE, "f8", chunks=(8, 8))),
    ],
    ids=["npy", "npz", "member of sparse npz", "sparse npz", "mat", "mat 7.3"],
)
def test_a_header_beyond_memory_is_refused(read, content):
    with pytest.raises(FileError, match=r"needs [\d,]+ bytes of memory, but [\d,]+ are free"):
        read(content)


BROKEN = {
    "not numbers": saved(np.save, np.array([["a"]])),
    r"must be square, but its shape is \(2, 2, 2\)": saved(np.save, np.ones((2, 2, 2))),
    r"must be square, but its shape is \(\)": saved(np.save, 1.0),
    "is empty": saved(np.save, np.ones((0, 0))),
    "impossible shape": npy_header((-1, 2)),
    "more than the one array": saved(np.save, M) * 2,
    "header is truncated or damaged": saved(np.save, M).replace(b"descr", b"d'scr"),
    "truncated or damaged .CRC": gzip.compress(saved(np.save, M))[:-8] + bytes(8),
    "save a spreadsheet as CSV": zipped(sheet=b"").replace(b".npy", b".xml"),
    "MATLAB file is.* damaged": saved(scipy.io.savemat, {"A": M}).replace(
        b"\x09\0\0\0\x20",
        b"\x13\0\0\0\x20",  # the values' type code
    ),
    "Octave's binary format": b"Octave-1-L\0",
    "HDF5 file is not from MATLAB": b"\x89HDF\r\n\x1a\n",
    "holds no numeric array": saved(scipy.io.savemat, {"title": "stiffness"}),
    "sparse matrix is damaged": saved(
        np.savez, format="csr", shape=(2, 2), data=[1.0], indices=[10**9], indptr=[0, 1, 1]
    ),
}


@pytest.mark.parametrize("message", BROKEN)
def test_broken_files_name_the_cause(read, message):
    with pytest.raises(FileError, match=message):
        read(BROKEN[message])


def test_paths_that_are_not_files(tmp_path):
    with pytest.raises(FileError, match=r"missing\.npy: No such file"):
        read_operand(str(tmp_path / "missing.npy"), Request())
    with pytest.raises(FileError, match=r"directory|Permission"):
        read_operand(str(tmp_path), Request())


def test_matlab_73_without_h5py_says_what_to_install(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(FileError, match="pip install h5py"):
        read(FILES_OF_M["version-73.mat"])


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_bytes, args=[FILES_OF_M["plain.npy"]], daemon=True).start()
    assert_array_equal(read_operand(str(pipe), Request()), M)


@pytest.mark.parametrize("layout", ["dense", 3])
def test_an_archive_that_only_looks_sparse_gets_one_line(cli, layout):
    np.savez("A.npz", format=layout, shape=(2, 2), data=np.eye(2))
    assert "sparse matrix" in cli.fails("solve A.npz")
