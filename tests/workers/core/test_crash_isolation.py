from kvtransfer.prompt import Prompt
from workers.core.crash_isolation import CrashIsolation
from workers.protocol.messages import Generate
from workers.protocol.requests import Request


def test_a_request_with_two_crashes_runs_apart_from_others_with_any_and_delays_nobody_else():
    started = []
    isolation = CrashIsolation(
        lambda _, message: started.append((message.request.id, *message.outputs))
    )
    for id, crash_count in {"a": 1, "b": 1, "alone": 2, "c": 1, "gone": 1, "new": 0}.items():
        isolation.admit(
            None, Generate(Request(id, Prompt([1]), 5, n=2), {0: [], 1: []}, None, crash_count)
        )

    def after(cleared=(), stopped=()):
        for id in cleared:
            isolation.release(id)
        for id, choice in stopped:
            isolation.on_stopped(id, choice)
        isolation.start_those_due()
        return [started.pop(0) for _ in list(started)]

    assert after() == [("new", 0, 1), ("a", 0, 1), ("b", 0, 1)]
    assert after(stopped=[("a", None), ("b", 0), ("c", 0), ("gone", None)]) == []
    assert after(cleared=["b"]) == [("alone", 0, 1)]
    assert after(cleared=["alone"]) == [("c", 1)]
