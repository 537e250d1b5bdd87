"""Parses `vllm serve` arguments and prints their help as vLLM does, quirks included."""

import argparse
import json
import re
import site
from pathlib import Path

from .options import GROUPS


class _Boolean(argparse.Action):
    def __call__(self, parser, namespace, values, option_string=None):
        setattr(namespace, self.dest, option_string == self.option_strings[0])


def parse(arguments, minor):
    """Return the flags that were given, and those with every default added, by dashed name.

    Exits as argparse does on `--help` or a mistake.
    """
    parser, defaults = _build_parser(minor)
    if "--config" in arguments:  # `--config=file` parses, but loads nothing
        at = arguments.index("--config")
        loaded = _read_config(Path(arguments[at + 1]), minor)
        rest = arguments[:at] + arguments[at + 2 :]
        positional = rest[:1] if rest and not rest[0].startswith("-") else []
        arguments = positional + loaded + rest[len(positional) :]
    if "--help=all" in arguments:
        parser.print_help()
        parser.exit()
    dashed = [re.sub(r"^--[^.=]*", lambda name: name[0].replace("_", "-"), word) for word in arguments]
    given = vars(parser.parse_args(dashed))
    given["model"] = given.pop("model_tag") or given.get("model", defaults["model"])
    return given, defaults | given


def _build_parser(minor):
    parser = argparse.ArgumentParser(
        prog="vllm serve",
        usage="vllm serve [model_tag] [options]",
        description="Launch a local OpenAI-compatible API server to serve LLM completions via HTTP.",
    )
    parser.add_argument(
        "model_tag", nargs="?", help="The model tag to serve (optional if specified in config)"
    )
    defaults = {}
    for title, options in GROUPS.items():
        group = parser if title == "options" else parser.add_argument_group(title, f"Settings of {title}.")
        for option in options:
            if option.since <= minor <= option.until:
                defaults[_add(group, option, minor)] = option.default
    return parser, defaults


def _add(group, option, minor):
    names = option.names.split()
    name = names[0].removeprefix("--")
    common = {"dest": name, "default": argparse.SUPPRESS, "help": f"Sets it. (default: {option.default})"}
    metavar = name.upper().replace("-", "_")
    if option.kind is bool:
        verb, _, subject = name.partition("-")
        inverse = {"enable": "disable", "disable": "enable"}.get(verb) if minor >= 35 else None
        shown = [names[0], f"--{inverse}-{subject}" if inverse else f"--no-{name}"]
        hidden = [f"--no-{name}"] if inverse else []
        group.add_argument(*shown, *hidden, action=_Boolean, nargs=0, **common).option_strings = shown
    elif option.kind is None:
        group.add_argument(*names, action="store_true", **common)
    elif option.kind is list:
        group.add_argument(*names, nargs="+", metavar=metavar, **common)
    elif isinstance(option.kind, list):
        group.add_argument(*names, metavar=str(option.kind), **common)
    elif isinstance(option.kind, tuple):
        group.add_argument(*names, type=type(option.kind[0]), choices=option.kind, **common)
    else:
        group.add_argument(*names, type=option.kind, metavar=metavar, **common)
    return name


def _read_config(path, minor):
    if path.suffix not in (".yaml", ".yml"):
        raise SystemExit(f"ValueError: Config file must be of a yaml/yml type. {path.suffix[1:]} supplied")
    # The program starts without site-packages, for speed. Only vLLM's own YAML library has its YAML quirks.
    site.main()
    import yaml

    arguments = []
    for key, value in yaml.safe_load(path.read_text()).items():
        if value is True:
            arguments.append(f"--{key}")
        elif isinstance(value, list):
            arguments += [f"--{key}", *map(str, value)] if value else []
        elif isinstance(value, dict) and minor > 11:
            arguments += [f"--{key}", json.dumps(value)]
        elif value is not False:
            arguments += [f"--{key}", str(value)]
    return arguments
