import csv
import io
from typing import NamedTuple

import pytest

from bayesbandits.cli.app import run


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def rows(self):
        assert self.code == 0, self.err
        return list(csv.DictReader(io.StringIO(self.out)))


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run a command line in this process and an empty folder. An exception that would be a traceback fails the test."""
    monkeypatch.chdir(tmp_path)

    def call(line, *more):
        with pytest.raises(SystemExit) as stop:
            run([*line.split(), *map(str, more)])
        return Result(stop.value.code, *capsys.readouterr())

    return call
