"""Bugs that the simulator must catch. Each takes a method, and returns a faulty one."""

from dataclasses import replace

from cluster.ingress.dispatcher import Dispatcher
from kvtransfer import slicing
from kvtransfer.pins import Pins
from kvtransfer.prompt import Prompt
from kvtransfer.receiver import Receiver
from kvtransfer.sender import Sender
from workers.core.arrays import ints
from workers.core.cache.block_table import BlockTable
from workers.core.cache.disk_tier import DiskTier
from workers.core.cache.manager import KVCacheManager
from workers.core.cache.state_table import StateBlockTable
from workers.core.drafts.draft_model import ModelDraftScheduler
from workers.core.drafts.eagle import EagleDraftScheduler
from workers.core.drafts.tree_search import TreeSearch
from workers.core.handoff.cache_fill import CacheFill
from workers.core.scheduler import state_access, verifier
from workers.core.scheduler.adapter_slots import AdapterSlots
from workers.core.scheduler.result_processor import StepResultProcessor
from workers.core.scheduler.sequence import Sequence
from workers.core.scheduler.slots import OWN_CHUNKS, SAMPLE, TOP_K
from workers.core.scheduler.step_builder import StepInFlight
from workers.protocol.capacity import DRAFT, TARGET
from workers.protocol.hashing import HASH_BYTES


def unpin_only_the_first_window(original):
    return lambda pins, blocks: original(pins, dict(list(blocks.items())[:1]))


def cache_what_was_only_scheduled(original):
    def commit(table, computed, hashes):
        original(table, min(table.scheduled, len(hashes) * table.block_size), hashes)
        table._storage.computed[table.row] = computed

    return commit


def unpin_before_the_write_ends(original):
    def write(sender, transfer, blocks):
        original(sender, transfer, blocks)
        sender._pins.release(transfer.grant.transfer)

    return write


def reuse_a_destination_after_a_timeout(original):
    def on_tick(receiver, now_s):
        for transfer_id, quarantine in list(receiver._quarantined.items()):
            if now_s - (quarantine.since_s or now_s) > 5:
                receiver._release(transfer_id)
        original(receiver, now_s)

    return on_tick


def close_no_connection(original):
    def replace_agent(receiver):
        agent_metadata = receiver._agent_metadata
        original(receiver)
        receiver._outbox.replace_agent = False
        receiver.on_agent_replaced(agent_metadata)

    return replace_agent


def give_the_draft_the_targets_chunk_size(original):
    def add_own_chunks(drafts, plan, running):
        original(drafts, plan, running)
        target, draft = plan.chunks(TARGET), plan.chunks(DRAFT)
        if target and draft:
            sizes = dict(zip(target.slots, target.ends - target.starts, strict=True))
            for index, slot in enumerate(draft.slots):
                end = draft.starts[index] + sizes.get(slot, 0)
                if slot in sizes and plan.slots.sequences[slot].tables[DRAFT].grow(int(end)):
                    draft.ends[index] = end

    return add_own_chunks


def keep_rejected_drafts(original):
    def roll_back(processor, model, flight, chunks, kept, aborted):
        original(processor, model, flight, chunks, kept, aborted)
        for slot, end in zip(
            *(c[kept < chunks.ends] for c in (chunks.slots, chunks.ends)), strict=True
        ):
            processor._slots.sequences[slot].tables[model].commit(int(end), [b""] * end)

    return roll_back


def roll_back_under_the_next_step(original):
    def roll_back(processor, model, flight, chunks, kept, aborted):
        last_step = processor._slots.last_step.copy()
        processor._slots.last_step[chunks.slots] = flight.number
        original(processor, model, flight, chunks, kept, aborted)
        processor._slots.last_step[:] = last_step

    return roll_back


def forget_the_drafts_that_the_step_before_accepted(original):
    return lambda flight, by_slot: None


def leave_a_side_branch_where_it_is(model):
    def bug(original):
        def moves_in(batch, *more):
            return {pool: m for pool, m in original(batch, *more).items() if pool.model != model}

        return moves_in

    return bug


def search_with_no_tree_mask(original):
    def next_pass(search):
        own = original(search)
        if own.batch:
            own.batch.trees = {}
        return own

    return next_pass


def hash_eagles_blocks_like_the_targets(original):
    def hashes(draft_scheduler, sequence):
        return [block_hash[:HASH_BYTES] for block_hash in original(draft_scheduler, sequence)]

    return hashes


def write_to_a_shared_partial_block(original):
    def fork(table):
        child = original(table)
        child._shares_last_block = False
        child._set_end(child._end)
        return child

    return fork


def move_a_window_with_the_scheduled_tokens(original):
    def slide(table):
        computed = table.computed
        table._storage.computed[table.row] = table.scheduled
        original(table)
        table._storage.computed[table.row] = computed

    return slide


def keep_the_counts_of_a_beams_dropped_tokens(original):
    def follow(sequence, parent, block_size):
        common_blocks = original(sequence, parent, block_size)
        sequence._slots.removed_tokens.clear()
        return common_blocks

    return follow


def keep_one_block_too_many_of_a_dropped_beam(original):
    return lambda cache, tables, parents, common: original(cache, tables, parents, common + 1)


def keep_the_partial_block_of_a_dropped_beam(original):
    def follow(cache, tables, parents, common_blocks):
        original(cache, tables, parents, common_blocks)
        if copies := cache.take_copies(ints(*(table.row for table in tables))):
            cache.release_sources(copies)

    return follow


def send_a_latent_from_every_rank_that_has_it(original):
    def parts(write, ours):
        for rank, part in original(write, ours):
            latents = {p: s for p, s in part.slices.items() if p.spec.name == "latent attention"}
            yield rank, part
            for other in set(range(len(ours))) - {rank} if latents else ():
                sources = {pool: part.sources[pool] for pool in latents}
                if all(pool in ours[other] for pool in latents):
                    yield other, replace(part, sources=sources, slices=latents)

    return parts


def keep_no_state_in(mode):
    def bug(original):
        def state_to_keep(slots, slot, end):
            return (None, True) if slots.mode[slot] == mode else original(slots, slot, end)

        return state_to_keep

    return bug


def count_accepted_drafts_as_computed(original):
    def take_samples(processor, *arguments):
        cache = processor._caches[TARGET]
        states, cache.states = cache.states, None
        gains = original(processor, *arguments)
        cache.states = states
        return gains

    return take_samples


def cache_a_head_that_a_dropped_step_has_moved(original):
    def cache_last_boundary(table):
        table._anchor_position = 0
        table._storage.scheduled[table.row] = table.computed
        original(table)

    return cache_last_boundary


def advance_a_cached_state_in_place(original):
    def access(table, start, end, keep, only_advances):
        source, writes = original(table, start, end, keep, only_advances)
        return source, writes | ({end: source} if start in table._fixed and writes else {})

    return access


def leave_the_adapter_out_of_the_hashes(original):
    return property(lambda prompt: prompt.salt.encode())


def swap_out_an_adapter_that_is_in_use(original):
    def acquire(slots, user, adapter):
        if adapter and adapter not in slots.loaded and slots.in_use:  # in the wrong slot
            loaded = list(slots.loaded)
            idle, used = loaded.index(next(iter(slots._idle))), loaded.index(slots.in_use[0])
            loaded[idle], loaded[used] = loaded[used], loaded[idle]
            slots.loaded = tuple(loaded)
        original(slots, user, adapter)

    return acquire


def go_on_from_a_token_too_early_after_a_migration(original):
    def on_report(dispatcher, worker, report):
        moved = [dispatcher._attempts[id] for id in report.suspended if id in dispatcher._attempts]
        for stream in moved:
            for tokens in stream.outputs.values():
                del tokens[-1:]
        original(dispatcher, worker, report)

    return on_report


def cache_a_fill_that_failed(original):
    def fail(fill, reason):
        for id, blocks in fill._reserved.items():
            for position, block in blocks.items():
                fill._scheduler.pools[id].cache_block(block, fill._hashes[position])
        original(fill, reason)

    return fail


def number_each_piece_of_a_warming_from_zero(original):
    def reserve(fill):
        blocks = original(fill)
        if blocks and fill._is_warming:
            return {pool: dict(enumerate(own.values())) for pool, own in blocks.items()}
        return blocks

    return reserve


def write_a_block_that_was_evicted_during_its_copy(original):
    def on_staged(tier, batch, staged):
        trusted = {
            copy: (block_hash, tier._device[copy.pool].evictions[copy.source])
            for copy, (block_hash, _) in staged.items()
        }
        original(tier, batch, trusted)

    return on_staged


def trust_a_read_that_failed(original):
    return lambda tier, ended: original(tier, ended._replace(missing=frozenset()))


# Each has what is replaced, the bug, and a pattern for the failure that it must cause.
ANYWHERE = [
    (slicing, "_parts", send_a_latent_from_every_rank_that_has_it, "same bytes twice"),
    (Pins, "_unpin", unpin_only_the_first_window, "not clean"),
    (BlockTable, "commit", cache_what_was_only_scheduled, "cached"),
    (Sender, "_write", unpin_before_the_write_ends, "cached|stale or misplaced"),
    (Receiver, "on_tick", reuse_a_destination_after_a_timeout, "reached a released block"),
    (Receiver, "replace_agent", close_no_connection, "reached a released block"),
    (
        ModelDraftScheduler,
        "add_own_chunks",
        give_the_draft_the_targets_chunk_size,
        "over its budget|fit its tokens",
    ),
    (StepResultProcessor, "_roll_back", keep_rejected_drafts, "cached|stale or misplaced"),
    (StepResultProcessor, "_roll_back", roll_back_under_the_next_step, "released under"),
    (
        StepInFlight,
        "shift",
        forget_the_drafts_that_the_step_before_accepted,
        "'length'|stale or misplaced|draft has other tokens|another history",
    ),
    (
        EagleDraftScheduler,
        "hashes",
        hash_eagles_blocks_like_the_targets,
        "hash of other tokens",
    ),
    (
        BlockTable,
        "fork",
        write_to_a_shared_partial_block,
        "cached|stale or misplaced|changed|other tokens",
    ),
    (
        verifier,
        "_moves_in",
        leave_a_side_branch_where_it_is(TARGET),
        "cached|stale or mis|another history",
    ),
    (verifier, "_moves_in", leave_a_side_branch_where_it_is(DRAFT), "cached|stale"),
    (TreeSearch, "_next_pass", search_with_no_tree_mask, "saw other tokens"),
    (BlockTable, "slide", move_a_window_with_the_scheduled_tokens, "released under"),
    (Sequence, "follow", keep_the_counts_of_a_beams_dropped_tokens, "counts of other tokens"),
    (
        KVCacheManager,
        "follow",
        keep_one_block_too_many_of_a_dropped_beam,
        "other tokens|stale or misplaced",
    ),
    (
        KVCacheManager,
        "follow",
        keep_the_partial_block_of_a_dropped_beam,
        "other tokens|stale or misplaced",
    ),
]
OF_STATE = [
    (state_access, "_state_to_keep", keep_no_state_in(SAMPLE), "stale state|cached"),
    (state_access, "_state_to_keep", keep_no_state_in(TOP_K), "stale state|others read"),
    (state_access, "_state_to_keep", keep_no_state_in(OWN_CHUNKS), "stale state|cached"),
    (StepResultProcessor, "_take_samples", count_accepted_drafts_as_computed, "stale state"),
    (
        StateBlockTable,
        "_cache_last_boundary",
        cache_a_head_that_a_dropped_step_has_moved,
        "cached",
    ),
    (StateBlockTable, "access", advance_a_cached_state_in_place, "others read"),
]
OF_ADAPTERS = [
    (Prompt, "cache_key", leave_the_adapter_out_of_the_hashes, "KV of another adapter"),
    (AdapterSlots, "acquire", swap_out_an_adapter_that_is_in_use, "KV of another adapter"),
]
OF_REUSE = [
    (Dispatcher, "_on_report", go_on_from_a_token_too_early_after_a_migration, "repeated|'length'"),
    (CacheFill, "fail", cache_a_fill_that_failed, "cached"),
    (CacheFill, "reserve", number_each_piece_of_a_warming_from_zero, "cached"),
    (DiskTier, "_on_staged", write_a_block_that_was_evicted_during_its_copy, "cached"),
    (DiskTier, "_on_read", trust_a_read_that_failed, "cached"),
]
