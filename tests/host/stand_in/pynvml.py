"""First on PYTHONPATH, this gives a process the real pynvml over the scripted driver library."""

import importlib.machinery
import importlib.util
import os
import runpy
import sys
from pathlib import Path

_here = Path(__file__).resolve().parent
_elsewhere = [entry for entry in sys.path if Path(entry).resolve() != _here]
_spec = importlib.machinery.PathFinder.find_spec("pynvml", _elsewhere)
_real = sys.modules["pynvml"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_real)
_real.nvmlLib = runpy.run_path(str(_here.parent / "driver.py"))["Library"](Path(os.environ["SCRIPTED_NVML"]))
