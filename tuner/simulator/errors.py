"""What the simulator says when it would have to guess."""

from tuner.errors import InputError


class Unsupported(InputError):
    """A model, device or flag that the simulator does not model. The message names it."""
