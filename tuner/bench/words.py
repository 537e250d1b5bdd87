"""Synthetic text of an exact token count, from words that this server reads as one token each."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tuner.bench.tokens import TokenCounter
from tuner.workload.plan import Run

# Three letters and a space also make one token for whatever counts four characters to a token.
_WORDS = (
    "act add age ago aid aim air all and any arm art ask bad bag bar bed big bit box boy bus but buy can "
    "cap car cat cup cut day did dig dog dry due eat egg end era eye fan far fat few fit fix fly for fun "
    "gap gas get got had has hat her him his hit hot how ice ill its job joy key kid law lay led leg let "
    "lie lot low man map may men met mix net new nor not now odd off oil old one our out own pay pen per "
    "put ran raw red row run sad sat saw say sea see set she sit six sky son sum sun tax tea ten the too "
    "top try two use via war was way who why win yes yet you"
)
# A message's first word has no space before it, which splits all but the commonest.
_OPENERS = ("the", "and", "for", "not", "all", "one", "out", "new")
_FEWEST_WORDS = 32


@dataclass(frozen=True)
class Vocabulary:
    words: tuple[str, ...] = tuple(_WORDS.split())
    tokens_per_word: float = 1
    warning: str | None = None

    @classmethod
    def of(cls, counter: TokenCounter) -> Self:
        words = cls.words
        unchecked = "Synthetic prompts are built at one word a token, so their lengths are approximate."
        if (opening := counter.text(_OPENERS[0])) is None:
            return cls(warning=f"The server has no /tokenize. {unchecked}")

        def tokens(some: Sequence[str]) -> int:
            return (counter.text(" ".join([_OPENERS[0], *some])) or 0) - opening

        def single(some: Sequence[str]) -> list[str]:
            if tokens(some) == len(some):
                return list(some)
            half = len(some) // 2
            return single(some[:half]) + single(some[half:]) if half else []

        ratio = tokens(words) / len(words)
        if ratio == 1:
            return cls()
        if 1 < ratio < 1.5 and len(kept := single(words)) >= _FEWEST_WORDS:
            return cls(tuple(kept))
        if 0.25 <= ratio <= 4:
            return cls(words, ratio, "This tokenizer splits short words, so prompt lengths are approximate.")
        return cls(warning=f"The server's /tokenize gave counts that make no sense. {unchecked}")

    def text(self, runs: Sequence[Run], tokens: int) -> str:
        """The first `tokens` of the runs. A run's words depend on its id alone, whatever its length."""
        draws = b"".join(
            hashlib.shake_128(run.to_bytes(8)).digest(2 * max(1, round(length / self.tokens_per_word)))
            for run, length in runs
        )
        picks = np.frombuffer(draws, "<u2")[: max(1, round(tokens / self.tokens_per_word))]
        rest: bytes = self._table[picks[1:] % len(self.words)].tobytes()
        return _OPENERS[int(picks[0]) % len(_OPENERS)] + rest.decode()

    @cached_property
    def _table(self) -> NDArray[np.bytes_]:
        return np.array([f" {word}" for word in self.words], "S4")
