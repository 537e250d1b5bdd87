import pytest

from tests.host.driver import ScriptedDriver


@pytest.fixture
def driver(tmp_path_factory, monkeypatch):
    """One idle L40S, until the test scripts something else."""
    scripted = ScriptedDriver(tmp_path_factory.mktemp("driver"))
    scripted.install(monkeypatch)
    yield scripted
    assert scripted.library.users == 0, "an nvmlInit was left without its nvmlShutdown"
