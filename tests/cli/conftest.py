import pytest

from ssblast_gemm.cli import main
from ssblast_gemm.cli.files import Request, read_operand


@pytest.fixture
def read(tmp_path):
    """Save text or bytes under `name`, and read them as A, or as b if `rows` is given."""

    def save_and_read(content, name="data.txt", *, request=None, **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_operand(str(path), request or Request(**options))

    return save_and_read


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


class CommandLine:
    def __init__(self, capsys):
        self._capsys = capsys

    def run(self, command):
        try:
            status = main(command.split())
        except SystemExit as exit:
            status = exit.code
        return status, *self._capsys.readouterr()

    def succeeds(self, command):
        status, out, err = self.run(command)
        assert status == 0, err
        return out, err

    def fails(self, command):
        """The one line that a refused command prints."""
        status, out, err = self.run(command)
        assert status != 0
        assert out == ""
        (line,) = err.splitlines()
        assert line.startswith("ssblast-gemm: error: ")
        return line


@pytest.fixture
def cli(capsys, folder):
    return CommandLine(capsys)
