from workers.probation import Probation
from workers.protocol import Generate
from workers.request import Output, Request, Sample


def test_a_request_with_two_strikes_runs_apart_from_other_suspects_and_delays_nobody_else():
    started = []
    probation = Probation(lambda _, message: started.append((message.request.id, *message.outputs)))
    for id, strikes in {"a": 1, "b": 1, "alone": 2, "c": 1, "gone": 1, "new": 0}.items():
        probation.admit(None, Generate(Request(id, [1], 5, n=2), {0: [], 1: []}, None, strikes))

    def after(*settled):
        for id, choice in settled:
            if choice is None or id == "c":
                probation.on_stopped(id, choice)
            else:
                probation.on_output(Output(id, choice, [Sample(1)], None, 0))
        probation.start_those_due()
        return [started.pop(0) for _ in list(started)]

    assert after() == [("new", 0, 1), ("a", 0, 1), ("b", 0, 1)]
    assert after(("a", None), ("b", 0), ("c", 0), ("gone", None)) == []
    assert after(("b", 1)) == [("alone", 0, 1)]
    assert after(("alone", 0), ("alone", 1)) == [("c", 1)]
