"""How long one request would take on each worker, apart from that worker's load."""

from collections.abc import Callable, Collection
from functools import cache
from operator import attrgetter
from typing import NamedTuple

from cluster.routing.index import CacheIndex
from cluster.routing.profiles import Profile
from cluster.routing.view import WorkerView
from kvtransfer.blocks import Footprint
from kvtransfer.messages import PeerPrefix
from workers.protocol.hashing import block_hashes
from workers.protocol.latency import attention_pairs, disk_read_s, predict_s
from workers.protocol.requests import EchoRequest, Request, ScoreRequest, generation_footprint

SHORTLIST = 16  # in a larger cluster, only about this many workers are costed
PREFIX_SERVER_STEPS = 2  # a prefix's holder reads the fetch, then the grant, only between steps


class RoutingRequest(NamedTuple):
    """The part of a request that the router needs: its lengths and its block hashes."""

    prompt_tokens: int
    hashes: Callable[[int], list[bytes]]  # for a block size
    max_tokens: int
    n: int = 1
    item_tokens: int = 0  # to be scored after the prompt
    adapter: str = ""

    @staticmethod
    def of(request: Request, outputs: dict[int, list[int]]) -> "RoutingRequest":
        # A resumed stream goes on from its output. Several choices share only the prompt.
        output = outputs[0] if request.n == 1 and request.DECODES else []
        tokens = request.prompt.tokens + output
        # An echo takes from a cache only the tokens that it has already answered for.
        reusable = tokens[: len(outputs[0]) + 1] if isinstance(request, EchoRequest) else tokens
        hashes = cache(lambda size: block_hashes(request.prompt.with_tokens(reusable), size))
        job = RoutingRequest(len(tokens), hashes, 1, adapter=request.prompt.adapter)
        if isinstance(request, ScoreRequest):
            return job._replace(item_tokens=request.item_tokens)
        return job._replace(max_tokens=request.max_tokens - len(output), n=request.n)

    @property
    def footprint(self) -> Footprint:
        return generation_footprint(self.prompt_tokens, self.max_tokens, self.n)


class DecodeEstimate(NamedTuple):
    """The predicted cost of a request's decoding, on the workers of one profile."""

    step_s: float
    answer_s: float  # the whole answer, if it ran alone
    per_stream_s: float  # what it and one other stream would add to each other
    blocks: int


class PrefillEstimate(NamedTuple):
    """The predicted cost of a request's prefill, on workers with equal profiles and hits."""

    hit: int  # tokens cached on the worker itself, in any tier that is worth reading
    peer_prefix: PeerPrefix | None  # a longer prefix to fetch, if that beats computing it
    prefill_s: float  # until the first token, including the fetch or the restore
    stall_s: float  # what that would add to each running stream
    decode: DecodeEstimate


class Forecast:
    """One request's cache hits on every worker, and the estimates that follow from them.

    `holder` is the worker with the longest hit, from which another could fetch that prefix.
    That is how a prefill worker gets the KV of a conversation's last answer.
    """

    def __init__(
        self,
        job: RoutingRequest,
        index: CacheIndex,
        workers: Collection[WorkerView],
        answer_tokens: float,
    ) -> None:
        self.job = job
        self._answer_tokens = min(job.max_tokens, answer_tokens)
        self._hits = index.hits(job.hashes, job.prompt_tokens - 1)
        self.longest_hit = self._hits.longest
        self.holder = self._choose_holder(workers)
        self._decode_estimates: dict[Profile, DecodeEstimate] = {}

    def shortlist(self, workers: list[WorkerView]) -> list[WorkerView]:
        """Return the least loaded workers, and any other with a longer hit or another speed.

        One that has swapped the request's adapter in is kept too.
        """
        if len(workers) <= SHORTLIST:
            return workers
        stream_s, hits = self._estimate_decode(workers[0].profile).per_stream_s, self._hits
        ranked = sorted(workers, key=attrgetter("recent_work_s"))  # it settles ties
        ranked.sort(key=lambda w: w.backlog_s + stream_s * w.sequences)
        best, profile, adapter = ranked[:SHORTLIST], ranked[0].profile, self.job.adapter
        hit = max(hits.on_device(w.index_id) for w in best if w.profile is profile)
        longer = {bit // 2 for bit, tokens in enumerate(hits.by_bit) if tokens > hit}
        longer.update(index_id for index_id, tokens in hits.with_disk.items() if tokens > hit)
        return best + [
            w
            for w in ranked[SHORTLIST:]
            if w.index_id in longer
            or w.profile is not profile
            or (adapter and adapter in w.reported.loaded_adapters)
        ]

    def estimates(self, workers: list[WorkerView]) -> list[PrefillEstimate]:
        estimate, (by_bit, with_disk) = cache(self._estimate), self._hits
        return [
            estimate(
                w.profile,
                by_bit[2 * w.index_id],
                by_bit[2 * w.index_id + 1],
                with_disk.get(w.index_id, 0),
            )
            for w in workers
        ]

    def handoff_s(self, profile: Profile, estimate: PrefillEstimate, decode_hit: int) -> float:
        """Return how long the KV writes outlast the prefill.

        Each chunk is written while the next is computed.
        """
        tokens = self.job.prompt_tokens
        computed = tokens - (estimate.peer_prefix.tokens if estimate.peer_prefix else estimate.hit)
        chunks = -(-computed // profile.batch_tokens)
        writes_s = predict_s(profile.latency.link, chunks, profile.kv_bytes(tokens - decode_hit))
        return max(writes_s / chunks, writes_s - estimate.stall_s * (1 - 1 / chunks))

    def _choose_holder(self, workers: Collection[WorkerView]) -> WorkerView | None:
        hits, longest = self._hits, self.longest_hit
        if not longest:
            return None
        for hit_of in hits.on_device, hits.in_memory, hits.anywhere:  # the nearer, the sooner
            holders = [w for w in workers if hit_of(w.index_id) == longest and w.connected]
            if holders:
                return min(holders, key=lambda worker: worker.reported.last_step_s)
        return None

    def _estimate(
        self, profile: Profile, on_device: int, with_host: int, with_disk: int
    ) -> PrefillEstimate:
        hit = max(on_device, with_host)
        moving_s, peer_prefix = _restore_s(profile, hit - on_device), None
        compute_s, stall_s = self._compute_s(profile, hit)
        if with_disk:
            read_s = _read_s(profile, with_disk - hit)
            rest_s, rest_stall_s = self._compute_s(profile, with_disk)
            if read_s + rest_s < compute_s:
                hit, moving_s = with_disk, moving_s + read_s
                compute_s, stall_s = rest_s, rest_stall_s
        holder = self.holder
        if holder and hit < self.longest_hit and holder.profile.geometry == profile.geometry:
            fetch_s = self._fetch_s(holder, on_device)
            rest_s, rest_stall_s = self._compute_s(profile, self.longest_hit)
            if fetch_s + rest_s < moving_s + compute_s:
                moving_s, peer_prefix = fetch_s, PeerPrefix(holder.address, self.longest_hit)
                compute_s, stall_s = rest_s, rest_stall_s
        if profile not in self._decode_estimates:
            self._decode_estimates[profile] = self._estimate_decode(profile)
        return PrefillEstimate(
            hit, peer_prefix, moving_s + compute_s, stall_s, self._decode_estimates[profile]
        )

    def _compute_s(self, profile: Profile, hit: int) -> tuple[float, float]:
        """Return the prefill's whole time, and the time by which it stalls running streams.

        The stall leaves out the fixed cost of the steps, which streams pay in any case.
        """
        end, items = self.job.prompt_tokens, self.job.item_tokens
        tokens, pairs = end - hit + items, attention_pairs(hit, end) + items * end
        stall_s = predict_s(profile.latency.prefill, 0, tokens, pairs)
        return profile.prefill_s(tokens, pairs), stall_s

    def _fetch_s(self, holder: WorkerView, local_hit: int) -> float:
        profile, tokens = holder.profile, self.longest_hit
        write_s = predict_s(profile.latency.link, 1, profile.kv_bytes(tokens - local_hit))
        in_memory = self._hits.in_memory(holder.index_id)
        restore_s = _restore_s(profile, in_memory - self._hits.on_device(holder.index_id))
        restore_s += _read_s(profile, tokens - in_memory)
        return PREFIX_SERVER_STEPS * holder.reported.last_step_s + restore_s + write_s

    def _estimate_decode(self, profile: Profile) -> DecodeEstimate:
        job, tokens = self.job, self._answer_tokens
        fixed_s, sequence_s = profile.latency.decode
        # A step may seem to cost the same for any batch, but the batch has a limit.
        sequence_s = max(sequence_s, fixed_s / profile.sequences)
        step_s = fixed_s + job.n * sequence_s
        block_size, pools = profile.geometry
        footprint = generation_footprint(job.prompt_tokens, round(tokens), job.n)
        blocks = max(p.spec.peak_blocks(footprint, block_size, profile.batch_tokens) for p in pools)
        steps = tokens / profile.tokens_per_step
        return DecodeEstimate(step_s, steps * step_s, steps * (1 + job.n) * sequence_s, blocks)


def _restore_s(profile: Profile, tokens: int) -> float:
    return predict_s(profile.latency.restore, 1, profile.kv_bytes(tokens)) if tokens else 0.0


def _read_s(profile: Profile, tokens: int) -> float:
    return disk_read_s(profile.latency, profile.kv_bytes(tokens))
