"""Progress on stderr: a live line on a terminal, and plain lines elsewhere."""

import contextlib
import math
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from tuner.config.units import format_seconds


class Progress:
    def __init__(self, console: Console) -> None:
        self.best = ""
        self.left_s: Callable[[], float] = lambda: math.inf
        self._console = console
        self._doing = ""
        self._spinner = Spinner("dots")

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        if not self._console.is_terminal:
            yield
            return
        # Twice a second is lively enough, and costs the load generator nothing that it would notice.
        live = Live(console=self._console, get_renderable=self._render, refresh_per_second=2, transient=True)
        live.start()
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                live.stop()

    def say(self, line: str) -> None:
        with contextlib.suppress(OSError, SystemExit):  # a closed terminal or pipe must not end the run
            self._console.print(Text(line))

    def phase(self, launch: str, doing: str) -> None:
        before, self._doing = self._doing, f"{launch}: {doing}"
        if self._doing != before and not self._console.is_terminal:
            self.say(f"  {self._status()}")

    def _status(self) -> str:
        left_s = self.left_s()
        time_left = f"{format_seconds(max(left_s, 0))} left" if math.isfinite(left_s) else ""
        return " | ".join(filter(None, (self._doing, self.best, time_left)))

    def _render(self) -> Spinner:
        self._spinner.update(text=Text(self._status()))
        return self._spinner
