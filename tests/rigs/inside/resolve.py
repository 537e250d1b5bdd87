"""Runs vLLM's real command line up to the point where it would load a model.

Usage: python resolve.py ARGVS.json RESULTS.json
"""

import contextlib
import io
import json
import sys
from pathlib import Path

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.main import main
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.usage.usage_lib import UsageContext

SECTIONS = ("model_config", "parallel_config", "cache_config", "scheduler_config")
RENAMED = {"kv_cache_dtype": "cache_dtype", "scheduling_policy": "policy"}


def resolve(argv):
    parsed, complaint = [], io.StringIO()
    ServeSubcommand.cmd = staticmethod(parsed.append)
    sys.argv = ["vllm", *argv]
    try:
        with contextlib.redirect_stderr(complaint):
            main()
        return _engine_settings(parsed[0])
    except SystemExit:
        return {"error": complaint.getvalue()}
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}


def _engine_settings(arguments):
    """Every flag, with the engine's final value where it has one and the parsed value otherwise."""
    arguments.model = arguments.model_tag or arguments.model
    config = AsyncEngineArgs.from_cli_args(arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)
    final = {}
    for section in SECTIONS:
        final |= vars(getattr(config, section))
    return {
        name.replace("_", "-"): final.get(RENAMED.get(name, name), value)
        for name, value in vars(arguments).items()
    }


if __name__ == "__main__":
    source, target = map(Path, sys.argv[1:])
    target.write_text(json.dumps([resolve(argv) for argv in json.loads(source.read_text())], default=str))
