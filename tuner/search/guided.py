"""The default search: start from the simulator's ranking, and learn where it is wrong.

The next trial is the candidate whose expected gain is greatest for the GPU time that it takes. The
search has settled when none is expected to gain what its time is worth.
"""

import math
import random
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tuner.config.flags import changes, integer, show
from tuner.config.model import Config
from tuner.levers.speculation import SPECULATION, any_length
from tuner.records.environment import Environment
from tuner.records.experiment import Measurement
from tuner.records.warm_start import Precedent
from tuner.search.candidates import Candidate, Candidates
from tuner.search.cliffs import Axis, Vector
from tuner.search.outlook import SCHEDULING, Forecaster, Model, Outlook
from tuner.search.policy import DROUGHT, FEWEST_TRIALS, PRICE, SCREEN_NOISE, TIE, WIDE
from tuner.search.rematch import worth_a_rematch
from tuner.search.safety import screened_harms
from tuner.search.screens import Screens
from tuner.search.strategy import History
from tuner.simulator.refit import usable
from tuner.vllm.defaults import effective_flags
from tuner.vllm.precision import precision

_CAUTION = 5  # how many more times a gain beyond a screen's noise counts, to follow up a slim chance
_DISTRUST = 50  # the same, after a surprise
_CHANGE_RISK = 0.99  # for each flag changed, which only breaks ties
_ALTERNATIVE_WORTH = 0.1  # of a gain at the baseline's precision, where another precision leads
_MOST_ALTERNATIVES = 3
_AS_LIKELY = 0.75  # to serve within the limits; each step from the baseline costs a little of that chance
_BATCH_LIMITS = ("max-num-seqs", "max-num-batched-tokens", "enable-chunked-prefill")


@dataclass(frozen=True)
class _View:
    """What is made of one history. A worth is a row's expected gain over its price."""

    outlook: Outlook
    leaders: list[int]
    overall: Vector
    alternative: Vector  # for the baseline's precision alone


class Guided:
    def __init__(
        self,
        config: Config,
        candidates: Candidates,
        ranked: Sequence[Candidate],
        model: Model,
        environment: Environment,
        screens: Screens,
    ) -> None:
        self._config = config
        self._candidates, self._screens = candidates, screens
        self._row = {candidates.key(config.baseline_flags): 0}
        self._row |= {candidate.key: row for row, candidate in enumerate(ranked, start=1)}
        launches = [config.baseline_flags, *(candidate.flags for candidate in ranked)]
        # vLLM's defaults place an unset flag among the searched values.
        self._flags = [effective_flags({"model": config.model} | flags, environment) for flags in launches]
        names = [name for name, values in candidates.space.items() if len(values) > 1] or [*candidates.space]
        # Drafts of any length share their errors, and the model tells the lengths apart.
        self._placed = [flags | {SPECULATION: any_length(flags.get(SPECULATION))} for flags in self._flags]
        axes = {name: Axis.of([flags.get(name) for flags in self._placed]) for name in names}
        self._unforeseen = [axis for name, axis in axes.items() if name == "model" or not model.knows(name)]
        self._forecaster = Forecaster(config, model, launches, axes, screens)
        self._usual = np.array([precision(flags) == precision(launches[0]) for flags in launches])
        self._defaults = effective_flags({"model": config.model}, environment)
        self._risk = np.array([_CHANGE_RISK ** len(changes(self._flags[0], flags)) for flags in self._flags])
        self._kin: dict[str, list[int]] = defaultdict(list)
        for row in range(len(launches)):
            self._kin[self._family(row)].append(row)
        self._last: tuple[History, _View] | None = None

    def choose(self, history: History, seed: int) -> Candidate:
        ranked, rows = history.untried, self._untried(history)
        overall, alternative = (worth[rows] for worth in self._worth(history))
        worth = np.maximum(overall, alternative)
        ready = np.array([candidate.key in history.ready for candidate in ranked])
        left = self._config.budget.trials - len(history.tried) - len(history.pending)
        owed = self._owes_alternative(history)
        # The baseline's server may still be up, and coming back to it would take a start-up.
        if left > FEWEST_TRIALS and (alternative * ready).max() > (0 if owed else 1):
            worth = alternative * ready
        elif owed and history.tried and (left == 1 or self._has_settled(history)):
            worth = alternative
        elif (unmet := self._unmet(history)).any() and self._has_settled(history):
            worth = (worth + 1e-9) * unmet
        ties = np.flatnonzero(worth >= worth.max() * (1 - 1e-6))
        return ranked[self._plainest_like(random.Random(seed).choice(ties.tolist()), rows, history)]

    def _plainest_like(self, chosen: int, rows: list[int], history: History) -> int:
        """The first trial of its other flags takes the plainest scheduling that should do as well.

        Any other would have to be undone again, in a screen and perhaps a launch of its own.
        """
        row, outlook, baseline = rows[chosen], self._view(history).outlook, self._flags[0]
        met = self._begun(history)
        if any(changes(self._flags[row], self._flags[other]).keys() <= SCHEDULING for other in met):
            return chosen
        undoable = changes(baseline, self._flags[row]).keys() & SCHEDULING

        def undone(at: int) -> int:
            gap = changes(self._flags[row], self._flags[rows[at]])
            plain = all(gap[name] in (baseline.get(name), self._defaults.get(name)) for name in gap)
            return len(gap) * (plain and gap.keys() <= undoable)

        means, chance = outlook.scores.mean, outlook.chance
        good = (means[rows] < means[row] + SCREEN_NOISE) & (chance[rows] > _AS_LIKELY * chance[row])
        return max([chosen, *np.flatnonzero(good).tolist()], key=undone)

    def is_done(self, history: History) -> bool:
        owes = self._owes_alternative(history) or self._unmet(history).any()
        return self._has_settled(history) and not owes

    def estimates(self, history: History) -> dict[int, float]:
        mean = self._view(history).outlook.scores.mean
        if history.baseline and history.baseline.score:
            mean = mean - mean[0] + math.log(history.baseline.score)  # so that they compare with it
        return {at.number: math.exp(mean[self._row[tried.key]]) for tried, at in history.tried if at.score}

    def rematch(self, history: History, stretch: float, *, last_call: bool) -> Measurement | None:
        view, trials = self._view(history), self._launches(history)
        if history.pending or not view.leaders:
            return None
        replayed = Counter(row for row, _ in self._rematches(history))
        ready = {self._row[key] for key in history.ready}
        row = worth_a_rematch(view.outlook, view.leaders, trials, replayed, ready, stretch)
        if row is None:
            return None
        if last_call:
            return trials[row]
        if row not in ready:
            return None
        # Later trials may settle the question, so it waits while the server stays up, or a far better is due.
        following, means = self.choose(history, 0).key, view.outlook.scores.mean
        waits = following in history.ready or means[self._row[following]] < means[row] - WIDE
        return None if waits else trials[row]

    def _untried(self, history: History) -> list[int]:
        return [self._row[candidate.key] for candidate in history.untried]

    def _begun(self, history: History) -> list[int]:
        return [self._row[each.key] for each in (*history.pending, *(at for at, _ in history.tried))]

    def _unmet(self, history: History) -> Vector:
        """For each untried candidate, how many of its values no model foresees and no launch has had.

        Of a range, any other size than the baseline's will do.
        """
        met = [0, *self._begun(history)]
        unmet = np.zeros(len(self._flags))
        for axis in self._unforeseen:
            if not (axis.ordered and np.ptp(axis.positions[met])):
                unmet += ~np.isin(axis.positions, axis.positions[met])
        return unmet[self._untried(history)]

    def _launches(self, history: History) -> dict[int, Measurement]:
        trials = {self._row[candidate.key]: trial for candidate, trial in history.remembered}
        return {**({0: history.baseline} if history.baseline else {}), **trials}

    def _rematches(self, history: History) -> list[tuple[int, Measurement]]:
        keyed = ((self._candidates.key(launch.flags), launch) for launch in history.rematches)
        return [(self._row[key], launch) for key, launch in keyed if key in self._row]

    def _has_settled(self, history: History) -> bool:
        rows = self._untried(history)
        most = np.maximum(*self._worth(history))[rows].max(initial=0)
        if history.since_last_gain() >= DROUGHT or (history.tried and rows and most == 0):
            return True
        fewest = 1 if len(history.earlier) >= FEWEST_TRIALS else FEWEST_TRIALS
        return bool(len(history.tried) >= fewest and most < 1)

    def _owes_alternative(self, history: History) -> bool:
        """Whether the best flags at the baseline's own precision are yet to be measured."""
        served = any(trial.served and self._usual[self._row[tried.key]] for tried, trial in history.tried)
        return not served and bool(self._worth(history)[1][self._untried(history)].any())

    def _worth(self, history: History) -> tuple[Vector, Vector]:
        view = self._view(history)
        return view.overall, view.alternative

    def _view(self, history: History) -> _View:
        known = replace(history, tried=tuple(history.tried), untried=())
        if self._last and self._last[0] == known:
            return self._last[1]
        seen = list(self._launches(history).items())
        keyed = ((self._candidates.key(precedent.flags), precedent) for precedent in history.earlier)
        earlier = [(self._row[key], precedent) for key, precedent in keyed if key in self._row]
        pending = [self._row[candidate.key] for candidate in history.pending]
        again = [
            (row, launch) for row, launch in self._rematches(history) if usable(launch) and row in dict(seen)
        ]
        outlook = self._forecaster.outlook([*seen, *again], earlier, pending)
        leaders = [row for row, launch in seen if launch.eligible or (launch.feasible and not row)]
        leaders += [row for row in pending if outlook.chance[row] > 0.5]
        costs = self._costs(history, seen) + (1 - outlook.serves)  # a crash takes another start-up
        scale = self._risk * self._is_new(seen) / (PRICE * costs)
        weight = _DISTRUST if self._is_surprised(seen, earlier) else _CAUTION
        overall = outlook.gains(leaders, TIE) + weight * outlook.gains(leaders, SCREEN_NOISE)
        wanted = sum(self._usual[row] for row in (*dict(seen), *pending) if row) < _MOST_ALTERNATIVES
        alternative = outlook.gains([row for row in leaders if self._usual[row]], TIE) * self._usual
        view = _View(outlook, leaders, overall * scale, alternative * scale * _ALTERNATIVE_WORTH * wanted)
        self._last = known, view
        return view

    def _is_surprised(
        self, seen: list[tuple[int, Measurement]], earlier: list[tuple[int, Precedent]]
    ) -> bool:
        """What has been wrong once is likelier to be wrong where nothing was tried, so the search goes on.

        That is the simulator, or else an earlier search that was long enough to have met its errors.
        """
        expected, allowed = dict(enumerate(self._forecaster.predicted[:, 0])), WIDE
        if len(earlier) >= FEWEST_TRIALS:
            expected, allowed = (
                {row: math.log(precedent.score) for row, precedent in earlier if precedent.score},
                2 * WIDE,
            )
        gaps = [
            math.log(launch.score) - self._screens.bias(launch) - expected[row]
            for row, launch in seen
            if launch.score and not launch.violations and row in expected
        ]
        crashed = any(launch.failure for row, launch in seen if row in expected)
        return crashed or not np.ptp(gaps or [0]) < allowed

    def _costs(self, history: History, seen: list[tuple[int, Measurement]]) -> Vector:
        """As shares of a start-up and a benchmark."""
        costs = np.ones(len(self._flags))
        played = [launch for _, launch in seen if launch.served and launch.repeat_s]
        if played:
            share = statistics.fmean(1 - launch.fresh_startup_s / launch.repeat_s for launch in played)
            costs[[self._row[key] for key in history.ready]] = max(share, 0.1)
        return costs

    def _is_new(self, seen: list[tuple[int, Measurement]]) -> Vector:
        """Zero where a candidate differs from a measured one only in limits that the load never reached.

        So it is for another length of a sound draft, where acceptance by position promises no better.
        """
        new, predicted, baseline = np.ones(len(self._flags)), self._forecaster.predicted, dict(seen).get(0)
        for row, launch in seen:
            if launch.served and not self._config.budget.exhaust:
                peak = max(level.achieved_concurrency for level in launch.levels)
                drafts = self._flags[row].get(SPECULATION)
                sound = drafts and launch.feasible and not screened_harms(baseline, launch, self._config)
                for other in self._kin[self._family(row)]:
                    seats = {
                        min(integer(self._flags[either], "max-num-seqs") or peak, peak)
                        for either in (row, other)
                    }
                    dull = (predicted[other] == predicted[row]).all()
                    if self._flags[other].get(SPECULATION) != drafts:
                        dull = sound and predicted[other, 0] >= predicted[row, 0]
                    if len(seats) == 1 and dull:
                        new[other] = 0
        return new

    def _family(self, row: int) -> str:
        flags = sorted(self._placed[row].items())
        return show({name: value for name, value in flags if name not in _BATCH_LIMITS})
