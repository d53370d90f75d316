"""What the dispatcher does about lost, draining and killed workers."""

from cluster.ingress.crash_isolation import BACKOFF_S, MAX_DEATHS
from cluster.ingress.open_request import Failure
from cluster.telemetry.stats import Counts
from kvtransfer.prompt import Prompt
from tests.support.dispatching import Cluster
from workers.protocol.links import Disconnected
from workers.protocol.messages import Abort, ClaimEvacuation, Generate, IsolationStarted, WorkerLoad
from workers.protocol.requests import Output, Request, Sample


class Streams(Cluster):
    """Keeps track of the attempt that each request is on."""

    now_s = 0.0

    def __init__(self, prefill=0, decode=2):
        super().__init__(prefill, decode)
        self.attempts = {}

    def follow(self):
        sent = self.sent()
        for to, message in sent:
            if isinstance(message, Generate):
                self.attempts[message.request.id.partition("#")[0]] = to, message
        return sent

    def open(self, id, n=1):
        self.dispatcher.submit(Request(id, Prompt([1, 2]), 50, n=n), self.events.append)
        self.follow()

    def worker_of(self, id):
        return self.attempts[id][0]

    def token(self, id, token, choice=0, finish=None, attempt=None):
        worker, message = attempt or self.attempts[id]
        self.report(worker, [Output(message.request.id, choice, [Sample(token)], finish, 0)])

    def kill(self, name):
        self.dispatcher.remove_worker(self.infos[name].address)
        self.follow()

    def wait(self, seconds):
        self.now_s += seconds
        self.dispatcher.on_tick(self.now_s)
        return self.follow()

    def failures(self):
        return [event for event in self.events if isinstance(event, Failure)]


def test_open_choices_go_on_from_their_next_token_and_late_ones_are_dropped():
    streams = Streams()
    streams.open("a", n=3)
    streams.token("a", 7, choice=0)
    streams.token("a", 8, choice=1, finish="stop")
    first = streams.attempts["a"]
    streams.dispatcher.on_message(streams.infos["d0"].address, Disconnected())
    assert ("d0", Abort(first[1].request.id)) in streams.follow()
    assert (streams.worker_of("a"), streams.attempts["a"][1].outputs) == ("d1", {0: [7], 2: []})
    streams.token("a", 9, attempt=first)
    assert [(event.request, event.samples[0].token) for event in streams.events] == [
        ("a", 7),
        ("a", 8),
    ]


def test_a_prefill_worker_serves_streams_and_new_requests_when_no_decode_worker_is_left():
    streams = Streams(prefill=1, decode=1)
    streams.open("a")
    streams.kill("d0")
    streams.open("b")
    assert (streams.worker_of("a"), streams.worker_of("b"), streams.failures()) == ("p0", "p0", [])


def test_a_new_request_that_finds_no_worker_waits_for_one_up_to_the_deadline():
    streams = Streams(decode=1)
    streams.wait(100)
    streams.kill("d0")
    streams.open("a")
    streams.wait(50)
    streams.open("b")
    streams.wait(11)
    assert streams.failures() == [Failure("no worker could go on for 60 s", 503)]
    streams.add("d1")
    streams.wait(0.1)
    assert streams.worker_of("b") == "d1" and "a" not in streams.attempts


def test_a_stream_waits_for_a_replacement_up_to_the_deadline():
    streams = Streams(decode=1)
    streams.open("a")
    streams.kill("d0")
    streams.wait(59)
    streams.add("d1")
    streams.wait(0.1)
    assert streams.worker_of("a") == "d1"
    streams.kill("d1")
    streams.wait(59)
    assert streams.failures() == []
    streams.wait(2)
    assert streams.failures() == [Failure("no worker could go on for 60 s", 503)]
    assert streams.dispatcher.stats.counts == Counts(unsplit=2, recoveries=2)


def test_only_a_death_while_it_runs_in_isolation_fails_a_request():
    streams = Streams(decode=1)
    streams.open("killer")
    streams.open("bystander")
    for deaths, isolated in enumerate([[], ["killer", "bystander"], ["killer"]]):
        for id in isolated:
            worker, message = streams.attempts[id]
            assert message.crash_count == deaths
            streams.dispatcher.on_message(
                streams.infos[worker].address, IsolationStarted(message.request.id)
            )
        streams.kill(f"d{deaths}")
        streams.add(f"d{deaths + 1}")
        streams.wait(BACKOFF_S)
    assert [failure.status for failure in streams.failures()] == [500]
    assert (streams.worker_of("killer"), streams.worker_of("bystander")) == ("d2", "d3")


def test_a_token_before_each_crash_does_not_buy_endless_tries():
    streams = Streams(decode=MAX_DEATHS)
    streams.open("a")
    deaths = 0
    while not streams.failures():
        worker, message = streams.attempts["a"]
        streams.dispatcher.on_message(
            streams.infos[worker].address, IsolationStarted(message.request.id)
        )
        streams.token("a", 5)
        streams.kill(worker)
        streams.wait(BACKOFF_S)
        deaths += 1
    assert deaths == 4


def test_late_notices_of_deaths_do_not_fail_a_request_that_never_ran_alone():
    streams = Streams(decode=4)
    streams.open("a")
    for name in "d0", "d1", "d2":
        streams.dispatcher.on_message(streams.infos[name].address, Disconnected())
        streams.wait(BACKOFF_S)
    for name in "d0", "d1", "d2":
        streams.kill(name)
    assert (streams.worker_of("a"), streams.failures()) == ("d3", [])


def test_a_paused_request_takes_no_place_in_the_queue():
    streams = Streams()
    streams.open("a")
    streams.open("b")
    streams.dispatcher.pause("a")
    assert streams.dispatcher.unstarted == {0: {"b"}}


def test_workers_that_die_together_do_not_fail_a_request():
    streams = Streams(decode=6)
    streams.open("a")
    for number in range(5):
        streams.kill(f"d{number}")
    streams.wait(BACKOFF_S)
    assert (streams.worker_of("a"), streams.failures()) == ("d5", [])


def test_a_draining_worker_keeps_its_streams_only_until_another_can_take_them():
    streams = Streams(decode=1)
    streams.open("a")
    streams.report("d0", load=WorkerLoad(draining=True))
    assert streams.wait(1) == []
    streams.add("d1")
    assert [(to, type(message)) for to, message in streams.wait(1)] == [
        ("d0", Abort),
        ("d1", Generate),
        ("d0", ClaimEvacuation),
    ]
    assert streams.dispatcher.stats.counts == Counts(unsplit=2, handovers=1)


def test_a_client_that_never_reads_again_is_given_up():
    streams = Streams()
    streams.open("a")
    streams.dispatcher.pause("a")
    assert [type(message) for _, message in streams.wait(50)] == [Abort]
    streams.dispatcher.pause("a")
    streams.wait(50)
    assert streams.failures() == []
    streams.wait(11)
    assert streams.failures() == [Failure("the client read nothing for 60 s")]
    assert streams.dispatcher.stats.counts == Counts(unsplit=1, pauses=1)
