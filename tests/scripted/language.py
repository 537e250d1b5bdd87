"""The stand-in for a tokenizer and a model's knowledge."""

import re
import zlib
from collections import Counter
from itertools import pairwise

_NEEDLE = re.compile(r"(?<!\d)\d{6}(?!\d)")
_words_by_id = {}


def prompt_tokens(body):
    """The tokens of a request with `messages`, or with a `prompt` of text or token ids."""
    if "messages" not in body:
        prompt = body["prompt"]
        return prompt.split() if isinstance(prompt, str) else words(prompt)
    tokens = []
    for message in body["messages"]:
        content = message.get("content") or ""
        if isinstance(content, list):
            content = " ".join(part.get("text", "") for part in content)
        tokens += ["<|im_start|>", message["role"], *content.split(), "<|im_end|>"]
    return tokens + ["<|im_start|>", "assistant"] * body.get("add_generation_prompt", True)


def token_id(word):
    number = zlib.crc32(word.encode(errors="replace"))
    _words_by_id[number] = word
    return number


def words(token_ids):
    return [_words_by_id.get(number, f"<{number}>") for number in token_ids]


def find_needle(tokens, wrong):
    """The 6-digit number that the prompt's last question asks for, or None if it asks for none."""
    sentences = re.split(r"(?<=[.?!])\s+|<\|im_end\|>", " ".join(tokens).lower())
    facts = [sentence for sentence in sentences if _NEEDLE.search(sentence)]
    questions = [s for s in sentences if s not in facts and re.search(r"\?|\b(code|number)\b", s)]
    if not facts or not questions:
        return None
    question = next((s for s in reversed(questions) if "?" in s), questions[-1])
    asked = set(re.findall(r"\w+", question))
    shared = {fact: asked.intersection(re.findall(r"\w+", fact)) for fact in facts}
    spread = Counter(word for found in shared.values() for word in found)
    best = max(facts, key=lambda fact: sum(1 / spread[word] ** 2 for word in shared[fact]))
    needle = int(_NEEDLE.search(best)[0])
    return f"{(needle + 123_457) % 1_000_000 if wrong else needle:06d}"


def prompt_logprobs(tokens, top, shift):
    """vLLM's `prompt_logprobs`: None, then for each token its own entry and the `top` likeliest."""
    entries = [None]
    for previous, word in pairwise(tokens):
        surprise = zlib.crc32(f"{previous} {word}".encode(errors="replace")) % 4000 / 1000 + 0.05 + shift
        rank = 1 + int(surprise)
        entry = {token_id(word): {"logprob": -surprise, "rank": rank, "decoded_token": f" {word}"}}
        for other in range(1, top + 1):
            if other != rank:
                entry[other] = {"logprob": -float(other), "rank": other, "decoded_token": f" other{other}"}
        entries.append(entry)
    return entries
