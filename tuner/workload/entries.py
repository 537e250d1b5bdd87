"""Reads one entry of any supported format as a `Row`, whatever its fields are called."""

import json
import re
from functools import lru_cache
from typing import Any

from tuner.workload.rows import Row
from tuner.workload.values import Clock, parse_count

_SPELLINGS = {
    "prompt": "prompt text input question query instruction",
    "system": "system systemprompt",
    "messages": "messages",
    "conversations": "conversations conversation",
    "body": "body",
    "prompt_tokens": "prompttokens inputtokens contexttokens requesttokens inputlen promptlen promptlength",
    "input_length": "inputlength",  # Mooncake's name, which goes with timestamps in ms
    "output_tokens": "outputtokens generatedtokens responsetokens completiontokens outputlength outputlen",
    "max_tokens": "maxtokens maxcompletiontokens maxoutputtokens",
    "blocks": "hashids",
    "time": "timestamp time datetime arrivaltime arrivedat",
    "time_s": "timestamps times timestampseconds",
    "time_ms": "timestampms timems",
}
_FIELDS = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_ROLES = {"human": "user", **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant")}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
# What shapes the work of a recorded request. `stop` is left out, since it would cut a forced length.
_KEPT_FIELDS = frozenset(
    {"tools", "tool_choice", "response_format", "chat_template_kwargs", "reasoning_effort"}
    | {"temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty"}
)


class BadRowError(Exception):
    """Says what is wrong and how to mend it. With no line, it is about the entry being read."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


@lru_cache(maxsize=1024)
def field_name(key: str) -> str | None:
    """Our name for a column or key, whatever its case, spacing and punctuation."""
    return _FIELDS.get(_squeezed(key))


def _squeezed(key: str) -> str:
    return re.sub(r"[^a-z0-9]", "", key.lower())


class EntryReader:
    """One for each file, since a date is read in the light of those before it."""

    def __init__(self) -> None:
        self._clock = Clock()
        self._unit_s: float | None = None

    def row(self, line: int, entry: Any) -> Row | str:
        """The row, or why it is left out. Raises BadRowError."""
        if isinstance(entry, str):
            entry = {"prompt": entry}
        if not isinstance(entry, dict):
            raise BadRowError('this is not a request. Write it like {"prompt": "..."}.')
        known = _known(entry)
        if isinstance(body := known.get("body"), dict):  # a line of an OpenAI batch
            known, entry = known | _known(body), body
        try:
            return self._row(line, known, entry)
        except ValueError as error:
            raise BadRowError(str(error)) from None

    def _row(self, line: int, known: dict[str, Any], entry: dict[str, Any]) -> Row | str:
        time_s = self._time_s(known, entry)
        output = known.get("output_tokens", known.get("max_tokens"))
        output_tokens = None if output is None else parse_count(output, "the output length")
        if output_tokens == 0:
            return "no output, which is how traces record a failed request"
        if "prompt" in known or "messages" in known or "conversations" in known:
            every_turn = "conversations" in known and "messages" not in known
            messages = _messages(known, every_turn)
            if not any(message["role"] not in ("system", "assistant") for message in messages):
                if every_turn:
                    return "no message from the user"
                raise BadRowError("this request has no message from the user.")
            return Row(line, time_s, messages, every_turn, output_tokens=output_tokens, fields=_fields(entry))
        length = known.get("prompt_tokens", known.get("input_length"))
        if length is None:
            raise BadRowError(
                "this row has no prompt. It needs a value for `prompt`, `messages` or `input_tokens`."
            )
        if output is None and any(field_name(key) == "output_tokens" for key in entry):
            raise BadRowError("the output length is empty. Give a number of tokens.")
        if not (prompt_tokens := parse_count(length, "the prompt length")):
            return "an empty prompt"
        blocks = _blocks(known["blocks"]) if "blocks" in known else []
        return Row(line, time_s, prompt_tokens=prompt_tokens, blocks=blocks, output_tokens=output_tokens)

    def _time_s(self, known: dict[str, Any], entry: dict[str, Any]) -> float | None:
        if "time" in known:
            self._unit_s = self._unit_s or _unit_s(known, entry)
            return self._clock.seconds(known["time"], self._unit_s)
        for name, unit_s in (("time_s", 1), ("time_ms", 0.001)):
            if name in known:
                return self._clock.seconds(known[name], unit_s)
        return None


def _unit_s(known: dict[str, Any], entry: dict[str, Any]) -> float:
    """What a plain number under `timestamp` counts, judged by the file's first."""
    if "input_length" in known:
        return 0.001
    first = str(known["time"]).strip()
    if spreadsheet_date := re.fullmatch(r"[45]\d{4}(\.\d+)?", first):
        if any(_squeezed(key) == "contexttokens" for key in entry):  # Azure's traces hold only dates
            return 86_400
        if len(spreadsheet_date[1] or "") > 4:
            raise BadRowError(
                f'"{first}" could be seconds, or a spreadsheet\'s date. '
                "Name the column timestamp_s for seconds, or save it formatted as a date and time."
            )
    return 1


def _known(entry: dict[str, Any]) -> dict[str, Any]:
    known = {}
    for key, value in entry.items():
        if (name := field_name(key)) and value is not None and value != "":
            if name not in known or key.lower() == name:
                known[name] = value
            elif key.lower() == "input" and isinstance(value, str) and isinstance(known[name], str):
                known[name] += f"\n\n{value}"  # Alpaca's form: an instruction, then what it applies to
    return known


def _messages(known: dict[str, Any], every_turn: bool) -> list[dict[str, Any]]:
    given = known.get("messages", known.get("conversations", known.get("prompt")))
    if isinstance(given, str) and "messages" not in known and not every_turn:
        given = [{"role": "user", "content": given}] if given.strip() else []
    if not isinstance(given, list):
        raise BadRowError(
            'a prompt is text, and messages are a list like [{"role": "user", "content": "..."}].'
        )
    messages = [_message(message) for message in given]
    if every_turn:
        # Scraped chats are often split in mid-conversation, and templates refuse a reply to nothing.
        while messages and messages[0]["role"] == "assistant":
            del messages[0]
    if isinstance(system := known.get("system"), str):
        messages.insert(0, {"role": "system", "content": system})
    return messages


def _message(given: Any) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise BadRowError('a message is written like {"role": "user", "content": "..."}.')
    fields = {key.strip().lower(): value for key, value in given.items()}
    role = str(fields.get("role", fields.get("from", ""))).strip().lower()
    role, content = _ROLES.get(role, role), fields.get("content", fields.get("value"))
    if role not in _KNOWN_ROLES:
        raise BadRowError("a message needs a role: system, user, assistant or tool.")
    parts = isinstance(content, list) and all(isinstance(part, dict) for part in content)
    if not (isinstance(content, str) or parts or (content is None and fields.get("tool_calls"))):
        raise BadRowError("a message needs `content`: text, or a list of parts.")
    extras = {name: fields[name] for name in ("name", "tool_calls", "tool_call_id") if fields.get(name)}
    return {"role": role, "content": content, **extras}


def _fields(entry: dict[str, Any]) -> dict[str, Any]:
    # Text in these places is a table's cell, or a data set's own note on the row.
    kept = {name: entry[name] for name in sorted(_KEPT_FIELDS & entry.keys()) if entry[name] is not None}
    kept = {
        n: own for n, own in kept.items() if n in ("tool_choice", "reasoning_effort") or type(own) is not str
    }
    if not isinstance(kept.get("chat_template_kwargs", {}), dict):
        raise BadRowError('chat_template_kwargs is written like {"enable_thinking": false}.')
    return kept


def _blocks(given: Any) -> list[int]:
    try:
        return [int(block) for block in (json.loads(given) if isinstance(given, str) else given)]
    except (TypeError, ValueError, OverflowError):
        raise BadRowError("hash_ids must be a list of whole numbers.") from None
