"""Errors that are the operator's to mend."""


class StartupError(Exception):
    """A bad flag, config or model. The message is one line, shown without a traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.split()))
