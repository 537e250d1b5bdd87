"""Turns a plan's calls into request bodies for one server."""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

from tuner.bench.tokens import TokenCounter
from tuner.bench.words import Vocabulary
from tuner.workload.plan import Call, LevelPlan, Message, Request
from tuner.workload.rows import text_of
from tuner.workload.source import TooLongError

_FEWEST_OWN_TOKENS = 4  # with fewer, two requests could be the same
_MOST_PREPARED_BYTES = 256 << 20
_FILLER_PER_USER = 4
_FEWEST_FILLER = 64
_TEMPLATE_BOUND = 256  # more than any chat template adds to a message


class Bodies:
    """Asks the server about its tokenizer and template once, and never while the clock runs."""

    def __init__(self, counter: TokenCounter, model: str) -> None:
        self._counter, self._model = counter, model
        self._vocabulary: Vocabulary | None = None
        self._overheads: dict[tuple[bool, str], tuple[int, int]] = {}
        self._checked: tuple[Call, ...] = ()
        self._ready: dict[int, bytes] = {}
        self._ignore_eos = True
        self.warnings: list[str] = []

    def prepare(self, plan: LevelPlan) -> None:
        """Renders the measured requests and the likely filler. Raises TooLongError."""
        self._check_text_fits(plan)
        self._ready, self._ignore_eos, size = {}, plan.ignore_eos, 0
        spare = max(_FEWEST_FILLER, _FILLER_PER_USER * (plan.users or 0)) if plan.warmup else 0
        filler = (request for chat in islice(plan.filler, spare) for request in chat.requests)
        for request in chain(filler, _measured(plan)):
            for call in request.calls:
                if size < _MOST_PREPARED_BYTES:
                    body = self._ready[id(call)] = self._render(call, request.priority)
                    size += len(body)

    def take(self, call: Call, priority: int | None) -> bytes:
        return self._ready.pop(id(call), None) or self._render(call, priority)

    def _render(self, call: Call, priority: int | None) -> bytes:
        body = {
            **call.fields,
            "model": self._model,
            "messages": self._messages(call),
            "max_tokens": call.output_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self._ignore_eos:
            body["ignore_eos"] = True
        if priority is not None:
            body["priority"] = priority
        return json.dumps(body).encode()

    def _messages(self, call: Call) -> list[Mapping[str, Any]]:
        rendered, turn = [], 0
        for message in call.messages:
            if message.literal:
                rendered.append(_tagged(message.literal, message.tag))
                continue
            tokens = sum(length for _, length in message.runs)
            if message.role == "user":
                tokens = self._less_template(tokens, self._overhead(call)[min(turn, 1)])
                turn += 1
            rendered.append({"role": message.role, "content": self._words().text(message.runs, tokens)})
        return rendered

    def _less_template(self, tokens: int, overhead: int) -> int:
        fewest = min(tokens, _FEWEST_OWN_TOKENS)
        if tokens - overhead < fewest:
            self._warn("Some prompts are longer than stated: the chat template alone takes about that many.")
        return max(tokens - overhead, fewest)

    def _words(self) -> Vocabulary:
        if self._vocabulary is None:
            self._vocabulary = Vocabulary.of(self._counter)
            self._warn(self._vocabulary.warning)
        return self._vocabulary

    def _overhead(self, call: Call) -> tuple[int, int]:
        """The tokens that the chat template adds to the first turn, and to each later one."""
        system = call.messages[0].role == "system"
        key = (system, str([call.fields.get("chat_template_kwargs"), call.fields.get("tools")]))
        if key not in self._overheads:
            word_tokens = round(self._words().tokens_per_word)
            first = ["system"] * system + ["user"]
            totals = []
            for roles in (first, [*first, "assistant", "user"]):
                count = self._counter.chat([{"role": role, "content": "the"} for role in roles], call.fields)
                totals.append(max(0, (count or 0) - word_tokens * len(roles)))
            self._overheads[key] = (totals[0], max(0, totals[1] - totals[0]))
        return self._overheads[key]

    def _check_text_fits(self, plan: LevelPlan) -> None:
        texts = [call for call in plan.extremes if any(message.literal for message in call.messages)]
        if not texts or plan.extremes is self._checked:
            return
        if limit := self._counter.max_model_len():
            sizes = ((call, self._context_tokens(call)) for call in texts if _most_tokens(call) > limit)
            if over := [(call, size) for call, size in sizes if size > limit]:
                raise TooLongError(over, limit, plan.file)
        self._checked = plan.extremes

    def _context_tokens(self, call: Call) -> int:
        messages = self._messages(call)
        count = self._counter.chat(messages, call.fields)
        count = count or self._counter.text("\n".join(text_of(message) for message in messages))
        if count is None:
            self._warn("The server has no /tokenize, so prompts were not checked against its context length.")
        return (count or 0) + call.output_tokens

    def _warn(self, warning: str | None) -> None:
        if warning and warning not in self.warnings:
            self.warnings.append(warning)


def _measured(plan: LevelPlan) -> Iterator[Request]:
    return islice((request for chat in plan.chats for request in chat.requests), plan.measured)


def _most_tokens(call: Call) -> int:
    """A bound that needs no tokenizer: no token is shorter than a byte."""
    literals: Iterable[Message] = (message for message in call.messages if message.literal)
    text = json.dumps([call.fields, *(message.literal for message in literals)])
    return call.stated_tokens + len(text) + _TEMPLATE_BOUND * len(call.messages)


def _tagged(message: Mapping[str, Any], tag: int | None) -> Mapping[str, Any]:
    if tag is None:
        return message
    label, content = f"[{tag % 10**7:07}] ", message.get("content") or ""
    parts = isinstance(content, list)
    return {**message, "content": [{"type": "text", "text": label}, *content] if parts else label + content}
