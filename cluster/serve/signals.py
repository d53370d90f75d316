"""Ctrl-C, SIGTERM and a closed terminal all unwind the main thread, once."""

import signal

_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def stop_on_signals() -> None:
    for number in _SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as by nohup
            signal.signal(number, _stop)


def _stop(*_: object) -> None:
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # a second one would cut the clean-up short
    raise KeyboardInterrupt
