"""What the program saw, as JSON Lines that several processes append to."""

import fcntl
import json
import os
import time


class Journal:
    def __init__(self, folder):
        self._folder = folder
        self._file = os.open(folder / "journal.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self.launch = None

    def begin_launch(self):
        """Take the next launch number, counting from 1."""
        with (self._folder / "launches").open("ab") as tally:
            fcntl.flock(tally, fcntl.LOCK_EX)
            self.launch = tally.seek(0, os.SEEK_END) + 1
            tally.write(b".")

    def write(self, event, **fields):
        os.write(self._file, json.dumps({"event": event, "launch": self.launch, **fields}).encode() + b"\n")

    def stamp(self, name):
        self.write("launch", **{name: time.monotonic()})


def read(folder, event):
    path = folder / "journal.jsonl"
    # The last piece is empty, or a line that is still being written.
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [entry for entry in map(json.loads, lines) if entry.pop("event") == event]
