"""Text that a shell, YAML, a unit file, a page or a spreadsheet would like to interpret."""

from hypothesis import strategies as st

PIECES = [
    *"'\"`\\$%#&|;<>=+-@*_[]{}:, \t\n\r\x1b\x85\u2028é中",
    *("$(touch pwned)", "${HOME}", "$HOME", "$$", "%h", "%%", "\\n", "\nExecStart=/bin/false", "--help"),
    *("<script>alert(1)</script>", "</style>", "<img src=x>", "[red]", "[x](y)", "{{ 7 }}", "=1+1"),
    *("y", "no", "off", "1e3", "0o7", "12:30", "~", "null", "word"),
]
EVERYTHING = "=" + " ".join(PIECES) + "\\"
texts = st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join)
