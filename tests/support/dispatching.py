"""A real dispatcher, with the test speaking for its workers."""

from itertools import count

from cluster.dispatcher import Dispatcher
from cluster.routing.router import Router
from tests.support.views import FULL, WINDOW, worker_info
from workers.cache.hashing import block_hashes
from workers.protocol import CacheEvents, Load, Report
from workers.request import Output, Request, Sample

IDS = map(str, count())


class Cluster:
    def __init__(self, prefill=3, decode=2, disaggregate="auto"):
        self.dispatcher = Dispatcher(Router(disaggregate), recovery_timeout_s=60)
        self.events = []
        self.infos = {}
        for name in [f"p{i}" for i in range(prefill)] + [f"d{i}" for i in range(decode)]:
            self.add(name)

    def add(self, name):
        self.infos[name] = worker_info(name, "prefill" if name[0] == "p" else "decode")
        self.dispatcher.add_worker(self.infos[name])
        self.report(name, events=CacheEvents({}, is_snapshot=True))
        self.sent()

    def sent(self):
        return [(to.name, message) for to, message in self.dispatcher.outbox.take().messages]

    def report(self, name, outputs=(), load=None, events=None):
        report = Report(list(outputs), load or Load(), events)
        self.dispatcher.on_message(self.infos[name].address, report)

    def store(self, name, prompt, pools=(FULL, WINDOW), present=True, **options):
        hashes = dict.fromkeys(block_hashes(prompt, "", 16), present)
        self.report(name, events=CacheEvents(dict.fromkeys(pools, hashes), **options))

    def place(self, prompt, finish=True, salt=""):
        request = Request(next(IDS), prompt, 8, salt=salt)
        self.dispatcher.submit(request, self.events.append)
        ((decode, message),) = self.sent()
        if finish:
            self.report(decode, [Output(message.request.id, 0, [Sample(1)], "length", 0)])
        return message.prefill_on and message.prefill_on.name, decode
