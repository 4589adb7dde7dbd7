import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from hypothesis import settings

from hubnotes.data.download import data_home

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

REAL_DATA = data_home()


def pytest_runtest_setup(item):
    for marker in item.iter_markers("model"):
        try:
            hf_hub_download(marker.args[0], "config.json")
        except OSError:
            pytest.skip(f"cannot download {marker.args[0]}")


@pytest.fixture(autouse=True)
def private_data_folder(tmp_path, monkeypatch):
    """No test reads or writes the user's data folder unless it asks for `real_data`."""
    monkeypatch.setenv("HUBNOTES_DATA", str(tmp_path / "hubnotes-data"))


@pytest.fixture
def real_data(monkeypatch):
    """`real_data(relative)` gives a file of the real data sets, or skips the test if it is not there."""

    def find(relative):
        if not (REAL_DATA / relative).exists():
            pytest.skip(f"HUBNOTES_DATA has no {relative}")
        monkeypatch.setenv("HUBNOTES_DATA", str(REAL_DATA))
        return REAL_DATA / relative

    return find


@pytest.fixture(scope="module")
def psql():
    """A PostgreSQL server that listens only on a socket in its own folder. INITDB may name one that has pgvector."""
    initdb = (
        os.environ.get("INITDB")
        or shutil.which("initdb")
        or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    )
    if not initdb:
        pytest.skip("needs PostgreSQL")
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments, given=None):
            command = [Path(initdb).resolve().with_name(program), *arguments]
            return subprocess.run(
                command, input=given, user=user, cwd=folder, check=True, stdout=subprocess.PIPE
            ).stdout

        run("initdb", "-D", "data", "-E", "UTF8", "--no-locale", "--no-sync")
        run("pg_ctl", "-D", "data", "-l", "log", "-o", f"-h '' -k {folder}", "start")
        try:
            yield lambda statements: run(
                "psql", "-h", folder, "-d", "postgres", "-Atq", "-v", "ON_ERROR_STOP=1", given=statements.encode()
            )
        finally:
            run("pg_ctl", "-D", "data", "-m", "immediate", "stop")
