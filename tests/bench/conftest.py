import pytest

from tests.bench.playing import play_levels


@pytest.fixture
def bench(scripted):
    """Starts the scripted server with a script, plays a workload's first level, and gives its summary."""

    def run(script=None, flags=(), **workload):
        scripted.script(**script or {})
        with scripted.serve(*flags) as url:
            return play_levels(url, **workload)[0]

    return run
