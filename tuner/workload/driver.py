"""Who sends what when, which requests count, and when a level ends. It does no I/O and reads no clock.

The HTTP player and the simulator both run this loop, with times in seconds from the level's start:

    driver = Driver(plan, stop)
    while not driver.done:
        for send in driver.due(now_s):
            ...                             # start send.request.calls[0], and each later call in turn
        ...                                 # wait until driver.next_due_s, or until a request ends
        driver.finish(send, call_records)   # the failed call, if any, is the last
    result = driver.result()                # whatever is still open is abandoned
"""

import heapq
import math
from collections import deque
from dataclasses import dataclass
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from tuner.metrics.raw import CallRecord, LevelResult, RequestRecord, StopRule
from tuner.workload.laps import Laps, Stretch
from tuner.workload.plan import LevelPlan, Request
from tuner.workload.script import Part, Script

_HUNG_ERRORS = ("timeout", "stalled")
_HUNG_REQUESTS = 3
_HUNG_S = 10
MOST_OPEN = 10_000  # near what one client has sockets for
_SHORTEST_BACKOFF_S = 0.05  # while no request has succeeded
_HISTORIES_AT_ONCE = 4  # enough to keep a server prefilling, and too few to queue
_LEAST_PATIENCE_S = 120, 60  # for a first token, and for a later one
_PATIENCE = 4  # times the longest that any request has been served for


class _Slot(NamedTuple):
    """What one user sends next."""

    due_s: float
    order: int
    part: Part = Part(())  # with no turns, a new chat begins
    opening: Request | None = None  # goes before those, and is not measured
    first: bool = False  # a closed-loop user's first request
    stage: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class Send:
    request: Request
    start_s: float  # `timeout` counts from here. In an open loop it is the intended time, and starts latency
    measured: bool = False
    cold: bool = False
    then: _Slot | None = None  # None after a history
    arrival: int | None = None  # under laps, the number of the chat that it opens

    @property
    def is_continued(self) -> bool:
        """Whether a later prompt may begin with this one."""
        return self.then is None or bool(self.then.part.turns)


class Driver:
    def __init__(self, plan: LevelPlan, stop: StopRule | None = None) -> None:
        self._plan, self._stop, self._users = plan, stop, plan.users
        self._script = script = Script.of(plan)
        self._parts = deque(script.parts)
        self._laps = Laps(plan.lap, plan.measured) if plan.goes_round else None
        self._others = iter(plan.chats) if self._laps else islice(plan.filler, script.filler_used, None)
        self._histories = deque(script.histories)
        self._order = count()
        self._slots: list[_Slot] = []
        self._result = LevelResult(plan.level)
        self._only_lap = Stretch(math.inf)
        self._open = self._ended = 0
        self._cold_left = (self._users or 0) if plan.warmup else 0
        self._warm = not plan.warmup
        self._unstarted = self._users or math.inf
        self._answered = False
        self._busy_s = self._longest_s = self._last_success_s = self._success_took_s = 0.0
        self._hung: list[tuple[RequestRecord, bool]] = []  # since the last success, and whether measured
        self.measuring_since_s: float | None = None
        self.done = False
        if not self._histories:
            self._start_users(0)

    @property
    def next_due_s(self) -> float:
        """Infinite while only an answer can lead to another request."""
        if self._histories and self._open < _HISTORIES_AT_ONCE:
            return self._result.elapsed_s
        return self._slots[0].due_s if self._slots else math.inf

    def patience_s(self, served_s: float = 0) -> tuple[float, float]:
        """How long a request may wait for its first token, and for a later one, where no limit was set.

        A busy server is slow for all, so only one that waits far longer than any other took is lost.
        `served_s` is the age of an open request at its latest token.
        """
        self._longest_s = max(self._longest_s, served_s)
        first_s, later_s = _LEAST_PATIENCE_S
        return max(first_s, _PATIENCE * self._longest_s), max(later_s, _PATIENCE * self._longest_s)

    def due(self, now_s: float) -> list[Send]:
        """The requests to start now, in order."""
        sends = []
        while not self.done and self._histories and self._open < _HISTORIES_AT_ONCE:
            self._open += 1
            sends.append(Send(self._histories.popleft(), now_s))
        while not self.done and self._slots and self._slots[0].due_s <= now_s:
            slot = heapq.heappop(self._slots)
            if self._open >= MOST_OPEN:
                self._give_up(now_s)
            elif self._plan.warmup or slot.part.counted or self._parts:
                sends.append(self._send(slot, now_s if self._users else slot.due_s))
        return sends

    def finish(self, send: Send, calls: list[CallRecord]) -> None:
        """Takes a request that has ended, well or badly. Call it in the order that they end."""
        if self.done:
            return
        record = RequestRecord(calls[0].sent_s if self._users else send.start_s, calls, send.request.tier)
        now_s = self._result.elapsed_s = calls[-1].ended_s
        self._open -= 1
        if record.error is None:
            self._longest_s = max(self._longest_s, now_s - send.start_s)
        if send.then:
            self._answer(send, send.then, record)
        elif not (self._histories or self._open):
            self._start_users(now_s)
        self._watch_for_hang(record, send.measured)

    def result(self) -> LevelResult:
        result, lap = self._result, self._lap
        result.records = lap.records + result.records
        result.stopped_early = len(result.records) < self._plan.measured or self._is_hung()
        result.duration_s = self._duration_s(lap)
        result.backlog_growth = self._laps.growth if self._laps else 0
        return result

    @property
    def _lap(self) -> Stretch:
        return (self._laps and self._laps.measured) or self._only_lap

    @property
    def _counting(self) -> bool:
        return self._warm or (self._plan.short_warmup and self._answered and self._unstarted == 0)

    def _start_users(self, now_s: float) -> None:
        users, met = self._users or 1, self._script.met
        ramp_s = self._plan.ramp_s if self._plan.warmup else 0
        for user in range(users):
            slot = _Slot(now_s + ramp_s * user / users, next(self._order), first=True)
            self._slots.append(slot._replace(part=met[user].rest, opening=met[user].opening) if met else slot)

    def _send(self, slot: _Slot, start_s: float) -> Send:
        cold = not self._warm and (slot.first if self._users else not self._answered)
        # One who is early sends the opening again, which keeps up the load and leaves the script as it is.
        if slot.opening and (slot.first or (slot.part.counted and not self._counting)):
            send = Send(slot.opening, start_s, False, cold, slot)
        else:
            arrival = None
            if not (slot.part.counted or (slot.part.turns and self._plan.warmup)):
                slot, arrival = self._with_new_chat(slot)
            (request, *later), counted, _ = slot.part
            then = slot._replace(part=Part((*later,), max(counted - 1, 0)), opening=None)
            send = Send(request, start_s, counted > 0, cold, then, arrival)
        if send.measured and self.measuring_since_s is None:
            self.measuring_since_s = start_s
            self._only_lap = Stretch(start_s, ended_before=self._ended)
        self._unstarted -= slot.first
        self._cold_left += cold and not self._users
        self._open += 1
        self._result.achieved_concurrency = max(self._result.achieved_concurrency, self._open)
        return send

    def _with_new_chat(self, slot: _Slot) -> tuple[_Slot, int | None]:
        arrival = stage = None
        if self._counting and self._parts and not self._laps:
            part = self._parts.popleft()
        else:
            chat = next(self._others)
            # A user who waits for the measured chats must be free when they begin.
            part = Part(chat.requests[: 1 if self._users and self._parts else None], 0, chat.gap_s)
        if self._laps:
            arrival, stage = self._laps.arrive(len(part.turns), slot.due_s, self._ended, warm=self._counting)
            if stage is not None and (place := arrival % self._plan.lap) < len(self._script.parts):
                part = part._replace(counted=self._script.parts[place].counted)
            self._settle()
        if not self._users:
            heapq.heappush(self._slots, _Slot(slot.due_s + part.gap_s, next(self._order)))
        return slot._replace(part=part, stage=stage or 0), arrival

    def _answer(self, send: Send, then: _Slot, record: RequestRecord) -> None:
        now_s = record.calls[-1].ended_s
        failed, taken_s = record.error is not None, now_s - send.start_s
        pause_s = send.request.think_s + (self._backoff_s(taken_s) if failed else 0)
        self._ended += 1
        if not failed:
            self._success_took_s = taken_s
        if not self._answered:
            self._answered = True
            self._hasten_ramp(now_s, taken_s + pause_s)
        if send.cold:
            self._result.cold.append(record)
            self._cold_left -= 1
            self._warm = not self._cold_left
        if self._laps and send.arrival is not None:
            self._laps.note_wait(send.arrival, record)
        if send.measured:
            if self._laps:
                self._laps.count(then.stage, record)
            else:
                self._only_lap.records.append(record)
            self._busy_s += taken_s + pause_s
            is_first = not self._laps or self._laps.is_in_first_lap(then.stage)
            self.done = bool(self._stop and is_first and self._stop(record))
            self._settle()
        if self._users or then.part.turns:
            later = then._replace(due_s=now_s + pause_s, order=next(self._order), first=False)
            heapq.heappush(self._slots, later)

    def _settle(self) -> None:
        self.done |= self._laps.settle() if self._laps else len(self._lap.records) == self._plan.measured

    def _backoff_s(self, taken_s: float) -> float:
        """A refused user waits as long as an answer takes, or a few would send nearly all the requests."""
        if not self._plan.warmup:
            return 0
        return max(0, (self._success_took_s or _SHORTEST_BACKOFF_S * (not self._counting)) - taken_s)

    def _hasten_ramp(self, now_s: float, cycle_s: float) -> None:
        """Now that one cycle's length is known, the users still to start are spread over one more."""
        waiting = sorted(slot for slot in self._slots if slot.first)
        if waiting and waiting[-1].due_s > now_s + cycle_s:
            self._slots = [slot for slot in self._slots if not slot.first] + [
                slot._replace(due_s=now_s + cycle_s * (index + 0.5) / len(waiting))
                for index, slot in enumerate(waiting)
            ]
            heapq.heapify(self._slots)

    def _watch_for_hang(self, record: RequestRecord, measured: bool) -> None:
        if record.error is None:
            self._last_success_s = record.calls[-1].ended_s
            self._hung.clear()
        elif record.error in _HUNG_ERRORS:
            self._hung.append((record, measured))
        if not self.done and self._is_hung():
            self.done = True
            # Counted, so that a server that hangs during warm-up still shows why.
            self._result.records += [record for record, measured in self._hung if not measured]
            self._result.warnings.append(
                f"The level was ended after {len(self._hung)} requests in a row timed out or stalled."
            )

    def _give_up(self, now_s: float) -> None:
        """The queue would only grow. The requests that were still to be measured count as failed."""
        result = self._result
        message = f"{MOST_OPEN:,} requests were waiting at once."
        failed = RequestRecord(
            now_s, [CallRecord("", now_s, now_s, np.empty(0), error="overload", message=message)]
        )
        result.records += [failed] * min(self._plan.measured - len(self._lap.records), MOST_OPEN)
        result.warnings.append(f"The level was ended, since {message} Lower the load.")
        result.elapsed_s, self.done = now_s, True

    def _is_hung(self) -> bool:
        enough = len(self._hung) >= max(_HUNG_REQUESTS, self._result.achieved_concurrency)
        return enough and self._result.elapsed_s - self._last_success_s >= _HUNG_S

    def _duration_s(self, lap: Stretch) -> float:
        """The time that the measured requests' work stands for; docs/metrics.md gives the reasons."""
        result, ended = self._result, self._ended - lap.ended_before
        if self.measuring_since_s is None or not ended:
            return result.elapsed_s
        window_s = result.elapsed_s - lap.since_s
        if not self._plan.warmup:
            return window_s
        if self._users:
            return self._busy_s / self._users  # Little's law, which holds even when users move in convoy
        return window_s * len(result.records) / ended
