"""Finds the steady state of an open loop, or that there is none.

The same arrivals come round again and again, with other text. A server that keeps up therefore repeats its
backlog and its waits, and no luck of the draw blurs that. The first lap that adds to neither is measured.
Any run of a lap's length holds the same requests, so one that only began too empty is begun a little later.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field, replace
from statistics import fmean

from tuner.metrics.raw import RequestRecord

_STAGES = 4  # of a lap
_STEADY = 0.02  # the share of a lap by which its backlog may grow, for a server's jitter
_CREEP = 0.005  # waits that grow by less than that are an overload too, if they do in every lap
_JITTER_S = 0.05  # the least by which waits must grow
_LONGEST_ROUNDS = 10  # of a lap, or of the warm-up if that is longer. What grows for so long is endless
_LONG_S = 300  # or for this long, where laps take minutes
_HOPELESS_S = 60  # a first token so late, while the backlog grows, ends the wait for a lap's long chats


@dataclass
class Stretch:
    since_s: float
    backlog: int = 0  # requests that had arrived and not ended when it began, with each chat's later turns
    ended_before: int = 0
    records: list[RequestRecord] = field(default_factory=list)


class Laps:
    """A lap goes by the number of its first stage."""

    def __init__(self, chats: int, measured: int) -> None:
        self.growth = 0.0  # where the server falls behind: seconds of waiting that each second adds
        self._stages: list[Stretch] = []
        self._current = 0  # the lap that is measured, unless it proves unsteady
        self._chats, self._measured, self._per_lap = chats, measured, min(_STAGES, chats)
        self._latest: deque[RequestRecord] = deque(maxlen=measured)
        self._arrived = self._requests = self._first = self._lap_requests = 0
        self._waits_s: dict[int, float] = defaultdict(float)  # for each chat's first token
        self._hopeless = False

    @property
    def measured(self) -> Stretch | None:
        if not (stages := self._lap(self._current)):
            return None
        records = sorted(
            (at for stage in stages for at in stage.records), key=lambda at: at.calls[-1].ended_s
        )
        return replace(stages[0], records=list(self._latest) if self._hopeless else records)

    def is_in_first_lap(self, stage: int) -> bool:
        return stage < self._per_lap

    def arrive(self, turns: int, now_s: float, ended: int, *, warm: bool) -> tuple[int, int | None]:
        """Takes the next chat. Gives its number, and its stage if laps have begun."""
        number = self._arrived
        if warm and not self._stages:
            self._first = number
        if warm and number == self._opener(len(self._stages)):
            self._stages.append(Stretch(now_s, self._requests - ended, ended))
        self._arrived += 1
        self._requests += turns
        self._lap_requests += turns * (number < self._chats)
        return number, len(self._stages) - 1 if self._stages else None

    def note_wait(self, number: int, record: RequestRecord) -> None:
        """Of a chat's first request."""
        self._waits_s[number] = (record.ttft_ms or 0) / 1000

    def count(self, stage: int, record: RequestRecord) -> None:
        self._stages[stage].records.append(record)
        self._latest.append(record)

    def settle(self) -> bool:
        """Moves on past each lap that has ended unsteady. True once `measured` is the last word."""
        per_lap = self._per_lap
        while self._has_ended(at := self._current):
            lap, lap_s, warmup_s = self._stages[at], self._lap_s, self._stages[0].since_s
            allowed = max(1, _STEADY * min(self._lap_requests, lap.backlog))
            if self._grown(at) <= allowed and not self._rise(at):
                return True
            longest_s = max(_LONGEST_ROUNDS * warmup_s, min(_LONGEST_ROUNDS * lap_s, _LONG_S))
            if self.is_in_first_lap(at):
                # Within a reply's time, the backlog can look steady between two waves.
                self._current += 1 if lap_s / per_lap > warmup_s else per_lap
            elif all(map(self._was_queued, (at - per_lap, at))) or lap.since_s + lap_s > longest_s:
                return self._fall_behind(max(self._rise(at), self._overload(at)))
            else:
                self._current += per_lap
        last = ((len(self._stages) - 1) // per_lap - 1) * per_lap
        late = len(self._latest) == self._measured and (self._latest[-1].ttft_ms or 0) > 1000 * _HOPELESS_S
        if late and last > 0 and min(self._grown(last - per_lap), self._grown(last)) > 1:
            self._hopeless = True
            return self._fall_behind(self._overload(last))
        return False

    def _opener(self, stage: int) -> int:
        """The number of its first chat."""
        return self._first + stage * self._chats // self._per_lap

    def _lap(self, lap: int) -> list[Stretch]:
        return self._stages[lap : lap + self._per_lap]

    def _has_ended(self, lap: int) -> bool:
        answered = sum(len(stage.records) for stage in self._lap(lap))
        return len(self._stages) > lap + self._per_lap and answered == self._measured

    def _fall_behind(self, growth: float) -> bool:
        self.growth = growth
        return True

    @property
    def _lap_s(self) -> float:
        return self._stages[self._per_lap].since_s - self._stages[0].since_s

    def _grown(self, lap: int) -> int:
        return self._stages[lap + self._per_lap].backlog - self._stages[lap].backlog

    def _overload(self, lap: int) -> float:
        """The requests that the lap left over, for each that it ended."""
        return self._grown(lap) / max(self._lap_requests - self._grown(lap), 1)

    def _rise(self, lap: int) -> float:
        """By what share of a lap its requests waited longer than a lap before. Zero if that is only jitter.

        Where replies end in waves, the backlog at one moment can hide that.
        """
        end = self._opener(lap + self._per_lap)
        numbers = range(max(end - self._chats, self._chats), end)
        longer_s = fmean(self._waits_s[at] - self._waits_s[at - self._chats] for at in numbers)
        return longer_s / self._lap_s if longer_s > max(_CREEP * self._lap_s, _JITTER_S) else 0

    def _was_queued(self, lap: int) -> bool:
        """Whether most of the growth was waiting. A batch that is still filling grows too, and then stops."""
        return self._rise(lap) > max(self._grown(lap) / self._lap_requests / 2, _STEADY)
