import pytest

from tests.host.driver import ScriptedDriver
from tests.serving import free_port


@pytest.fixture
def driver(tmp_path_factory, monkeypatch):
    """One idle L40S, until the test scripts something else."""
    scripted = ScriptedDriver(tmp_path_factory.mktemp("driver"))
    scripted.install(monkeypatch)
    yield scripted
    assert scripted.library.users == 0, "an nvmlInit was left without its nvmlShutdown"


@pytest.fixture
def hub_cache(tmp_path_factory, monkeypatch):
    """An empty model cache, with no token, no proxy, and a closed port on loopback for the hub."""
    home = tmp_path_factory.mktemp("huggingface")
    for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_TOKEN", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_HOME", str(home))
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "*")
    return home / "hub"
