"""YAML in which text stays text for every reader: PyYAML, and the Go parsers of Compose and Kubernetes."""

import re
from typing import Any

import yaml

# PyYAML would leave `y`, `1e3` and `0o7` bare, which other parsers take for a switch or a number.
_BARE = re.compile(r"(--|/)?[A-Za-z][A-Za-z0-9_./-]+")
_BLOCK = re.compile(r"[!-~][ -~]*\n([ -~]*[!-~]\n)+")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)


def _text(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    style = None if _BARE.fullmatch(text) else "|" if _BLOCK.fullmatch(text) else '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _text)


def dump(*documents: Any) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=2**30)
