import pytest

from ssblast_gemm.cli.files import Request, read_operand


@pytest.fixture
def read(tmp_path):
    """Save text or bytes under `name`, and read them as A, or as b if `rows` is given."""

    def save_and_read(content, name="data.txt", *, request=None, **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_operand(str(path), request or Request(**options))

    return save_and_read
