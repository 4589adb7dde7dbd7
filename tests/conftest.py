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
