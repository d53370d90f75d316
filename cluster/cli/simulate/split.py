"""A worker that batches prompts and streams as the real scheduler does, in either role.

Like the real one, it has no code for a role: it does what the router sends it.
"""

from bisect import insort
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from math import ceil
from operator import attrgetter

from cluster.cli.simulate.worker import Outcome, Site, Worker, chunk
from cluster.routing.router import Route
from kvtransfer.blocks import blocks_for
from kvtransfer.messages import Address, PeerPrefix
from workers.core.cache.block_table import BlockTable
from workers.core.handoff.inbound import MAX_REFUSALS
from workers.core.scheduler.scheduler import LOOKAHEAD
from workers.protocol.capacity import TARGET
from workers.protocol.messages import Role, WorkerLoad

# Steps that only decode are alike, so this many are one event unless other work comes.
STEPS_AT_ONCE = 16
_ONE_TOKEN = chunk(0, 1)
_order = attrgetter("outcome.arrival_s")


@dataclass(eq=False, slots=True)
class _Task:
    """A request on one worker."""

    outcome: Outcome
    hashes: list[bytes]
    route: Route
    table: BlockTable
    known: int  # tokens; the last is computed only where the request decodes
    peer_prefix: PeerPrefix | None
    sender: "SplitWorker | None" = None  # that is to prefill it
    receiver: "tuple[SplitWorker, _Task] | None" = None  # that it is prefilled for
    head_start: int = 0  # it counts as queued from here
    is_warm: bool = False
    refusals: int = 0
    sent: int = 0  # tokens that the receiver has, or that are on their way
    room: int = 0  # tokens that its blocks hold, once it streams
    last_token_s: float = 0.0


class SplitWorker(Worker):
    def __init__(
        self, site: Site, name: str, role: Role, peers: Mapping[Address, "SplitWorker"]
    ) -> None:
        super().__init__(site, name, role)
        self.role: Role | None = None
        self._peers = peers
        self._size = self.capacity.block_size
        self._waiting: list[_Task] = []
        self._prompts: list[_Task] = []  # running, and still catching up
        self._streams: list[_Task] = []
        self._landings: dict[_Task, int] = {}  # the blocks that each will want and does not hold
        self._sequences = self._to_ask = 0
        self._link_free_s = 0.0
        # The steps under way: when they began, how long each takes, and how many there are.
        self._began_s = self._step_s = self._turn_s = 0.0
        self._steps = self._events = 0
        self._batch: list[_Task] = []
        self._chunks: list[tuple[_Task, int]] = []

    def submit(self, outcome: Outcome, hashes: list[bytes], route: Route) -> None:
        tokens = outcome.row.prompt_tokens
        outcome.cached_tokens = tokens - 1  # the least hit of any try will count
        task = _Task(outcome, hashes, route, self.new_table(), tokens, route.peer_prefix)
        if route.prefill and self.hit(hashes, tokens - 1) < tokens - 1:
            task.sender = self._peers[route.prefill.address]
        self._sequences += 1
        self._enqueue(task)

    def load(self) -> WorkerLoad:
        return WorkerLoad(
            queued_tokens=self.queued_tokens,
            queued_pairs=self.queued_pairs,
            sequences=self._sequences,
            used_blocks=self.pool.blocks - self.pool.available,
            last_step_s=self._turn_s if self._steps else 0.0,
            role=self.role,
        )

    def _enqueue(self, task: _Task) -> None:
        self._add(task)
        self._wake()

    def _add(self, task: _Task) -> None:
        task.table.seen_tokens = task.route.seen_tokens
        end = task.known - 1
        task.head_start = end if task.sender else self.reach(task.hashes, end, task.peer_prefix)
        self._to_ask += bool(task.sender)
        self.queue(task.head_start, end)
        insort(self._waiting, task, key=_order)

    def _take(self, task: _Task) -> None:
        self._to_ask -= bool(task.sender)
        self.queue(task.head_start, task.known - 1, -1)
        self._waiting.remove(task)

    def _wake(self) -> None:
        """There is new work, which is seen when the current step ends."""
        steps = ceil((self.clock.now_s - self._began_s) / self._step_s) if self._steps else 0
        if not self._steps:
            self._batch, self._chunks = [], []
            self._turn_after(0)
        elif (steps := max(1, steps)) < self._steps:
            self._turn_after(steps)

    def _turn_after(self, steps: int) -> None:
        self._steps = steps
        self._events += 1
        time_s = max(self.clock.now_s, self._began_s + steps * self._step_s)
        self.clock.at(time_s, partial(self._turn, self._events))

    def _turn(self, event: int) -> None:
        if event != self._events:
            return  # those steps were cut short
        started, ended = self._apply() if self._steps else ([], [])
        self._steps = 0
        self._schedule()
        self.report()
        for task in started:
            self.router.on_prefilled(task.route)
        for task in ended:
            self.router.on_answered(task.outcome.row.output_tokens)
            self.router.on_ended(task.route)

    def _schedule(self) -> None:
        budget = self.capacity.batch_tokens[TARGET]
        steps = min([STEPS_AT_ONCE, *map(_tokens_left, self._streams)])
        while not self._grow_streams(steps):
            if steps == 1:
                self._preempt(max(self._streams, key=_order))
            steps = 1
        self._admit(budget - len(self._streams))
        self._batch, self._chunks = self._streams[:budget], []
        budget -= len(self._batch)
        for task in self._prompts:
            goal = task.known - bool(task.receiver)
            if budget:
                end = min(goal, task.table.computed + budget)
                budget -= end - task.table.computed
                self._chunks.append((task, end))
        if self._batch or self._chunks:
            steps = 1 if self._chunks else steps
            spans = [(task.table.computed, end) for task, end in self._chunks]
            context = sum(task.known + (steps - 1) / 2 for task in self._batch)
            self._began_s = self.clock.now_s
            self._step_s = self.timing.step_s(spans, len(self._batch), context)
            self._turn_after(steps)

    def _grow_streams(self, steps: int) -> bool:
        """Get each stream the blocks for this many more steps. False if the pool is short."""
        short = [task for task in self._streams if task.known - 1 + steps > task.room]
        if len(short) * blocks_for(steps, self._size) > self.pool.available:
            return False
        for task in short:
            task.table.grow(task.known - 1 + steps)
            task.room = task.table.held_blocks(self.pool.id) * self._size
        return True

    def _preempt(self, task: _Task) -> None:
        task.outcome.preemptions += 1
        task.table.release()
        task.is_warm = False
        self._streams.remove(task)
        self._add(task)

    def _admit(self, budget: int) -> None:
        """Nothing overtakes a task that lacks room."""
        budget -= sum(task.known - task.table.computed for task in self._prompts)
        passed, may_ask = 0, True
        while passed < len(self._waiting):
            task = self._waiting[passed]
            places = self.capacity.sequences - len(self._streams) - len(self._prompts)
            may_start, may_warm = budget > 0 and places > 0, passed < LOOKAHEAD
            if not (may_start or may_warm or (may_ask and self._to_ask)):
                return
            if not (may_ask if task.sender else may_start or may_warm):
                passed += 1
            elif (spare := self._spare(task)) < 0:
                return
            elif task.sender:
                may_ask = places > len(self._landings) and spare >= sum(self._landings.values())
                if may_ask:
                    self._ask(task, task.sender)
            elif self._warm(task):
                continue
            elif may_start:
                budget -= self._start(task)
            else:
                passed += 1

    def _demand(self, task: _Task) -> int:
        blocks = blocks_for(task.known - bool(task.receiver), self._size)
        return blocks - self.blocks_in_use(task.hashes, self.hit(task.hashes, task.known - 1))

    def _spare(self, task: _Task) -> int:
        """The blocks left if it started, and each that is running took one more."""
        return self.pool.available - self._demand(task) - len(self._streams) - len(self._prompts)

    def _warm(self, task: _Task) -> bool:
        """Whether it has left the queue until its prefix comes, from a peer or from the host."""
        if task.is_warm:
            return False
        peer_prefix, task.peer_prefix, task.is_warm = task.peer_prefix, None, True
        hit = tokens = self.hit(task.hashes, task.known - 1)
        if peer_prefix and peer_prefix.tokens > hit:
            holder = self._peers[peer_prefix.holder]
            tokens, seconds = holder.serve(task.hashes, peer_prefix.tokens, hit)
            # It reads the question when this step ends, and the grant after the next.
            seconds += 1.5 * holder._step_s * bool(holder._steps)
            task.outcome.fetched_tokens = tokens - hit
            task.is_warm = False  # the host may have more
        elif not (seconds := self.restore(task.hashes, task.known - 1)):
            return False
        self._take(task)
        self.clock.at(self.clock.now_s + seconds, partial(self._warmed, task, tokens))
        return True

    def _warmed(self, task: _Task, tokens: int) -> None:
        self.store(task.hashes, tokens)
        self._enqueue(task)

    def _start(self, task: _Task) -> int:
        """Returns the tokens that it has to compute."""
        self._take(task)
        table, outcome = task.table, task.outcome
        if task.receiver:
            worker, theirs = task.receiver
            if not worker._reserve(theirs):
                return 0
            task.sent = theirs.sent
        table.acquire_longest_prefix(task.hashes, task.known - 1)
        has_room = table.grow(task.known - bool(task.receiver))
        assert has_room
        if not outcome.preemptions:
            outcome.cached_tokens = min(outcome.cached_tokens, table.computed)
        self.queue(table.computed, task.known - 1)
        self._prompts.append(task)
        tokens = task.known - table.computed
        self._on_progress(task)
        return tokens

    def _ask(self, task: _Task, sender: "SplitWorker") -> None:
        self._take(task)
        self._landings[task] = self._demand(task)
        table = sender.new_table()
        theirs = _Task(task.outcome, task.hashes, task.route, table, task.known, task.peer_prefix)
        theirs.receiver = self, task
        sender._enqueue(theirs)

    def _reserve(self, task: _Task) -> bool:
        """Its sender is about to start."""
        if self._spare(task) < 0:
            del self._landings[task]
            task.refusals += 1
            if task.refusals == MAX_REFUSALS:
                task.sender = task.peer_prefix = None
            self._enqueue(task)
            return False
        self._landings[task] = 0
        empty = task.table.reserve(task.hashes, task.known - 1)[self.pool.id]
        task.sent = max(0, task.known - 1 - len(empty) * self._size)
        return True

    def _on_progress(self, task: _Task) -> None:
        """Each chunk is written while the next is computed, and writes share the sender's link."""
        if not task.receiver:
            return
        computed = task.table.computed
        if computed > task.sent:
            start_s = max(self._link_free_s, self.clock.now_s)
            self._link_free_s, task.sent = start_s + self.write_s(computed - task.sent), computed
        if computed == task.known - 1:
            self._prompts.remove(task)
            task.table.release()
            worker, theirs = task.receiver
            self.clock.at(max(self._link_free_s, self.clock.now_s), partial(worker._land, theirs))

    def _land(self, task: _Task) -> None:
        del self._landings[task]
        task.sender = task.peer_prefix = None
        task.outcome.is_split = True
        task.table.commit(task.known - 1, task.hashes)
        task.table.grow(task.known - 1)  # takes no block, but tells eviction that it has started
        self._start_stream(task)
        self._wake()

    def _start_stream(self, task: _Task) -> None:
        task.room = task.table.held_blocks(self.pool.id) * self._size
        self._streams.append(task)

    def _apply(self) -> tuple[list[_Task], list[_Task]]:
        """Returns the tasks that got their first token, and those that got their last."""
        chunks = [chunk(task.table.computed, end) for task, end in self._chunks]
        chunks += [_ONE_TOKEN] * len(self._batch)
        for _ in range(self._steps):
            self.meter.on_step(chunks, self._step_s)
        self._turn_s = self._step_s
        for task, end in self._chunks:
            self.queue(task.table.computed, task.known - 1, -1)
            task.table.commit(end, task.hashes)
            self.queue(min(end, task.known - 1), task.known - 1)
            self._on_progress(task)
            if end == task.known:
                self._prompts.remove(task)
                self._start_stream(task)
                self._batch.append(task)
        started = [task for task in self._batch if task.known == task.outcome.row.prompt_tokens]
        return started, [task for task in self._batch if self._emit(task)]

    def _emit(self, task: _Task) -> bool:
        """Give it a token for each step. Returns whether it has ended."""
        outcome, now_s, first_s = task.outcome, self.clock.now_s, self._began_s + self._step_s
        if task.known == outcome.row.prompt_tokens:
            outcome.ttft_s, task.last_token_s = first_s - outcome.arrival_s, first_s
        gap_s = first_s - task.last_token_s or self._step_s * (self._steps > 1)
        if gap_s > outcome.longest_gap_s:
            outcome.longest_gap_s = gap_s
        task.known, task.last_token_s = task.known + self._steps, now_s
        task.table.commit(task.known - 1, task.hashes)
        if _tokens_left(task):
            return False
        if gaps := outcome.row.output_tokens - 1:
            outcome.tbt_s = (now_s - outcome.arrival_s - outcome.ttft_s) / gaps
        task.table.release()
        self._streams.remove(task)
        self._sequences -= 1
        return True


def _tokens_left(task: _Task) -> int:
    row = task.outcome.row
    return row.prompt_tokens + row.output_tokens - task.known
