"""The program's entry point: `python vllm.py FOLDER ARGUMENTS...`, where FOLDER holds the script."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[2]))
    from tests.scripted.launch import main

    main(Path(sys.argv[1]), sys.argv[2:])
