import random
from collections import Counter

import pytest

from kvtransfer.cache_specs import attention_spec
from kvtransfer.layout import PoolId
from kvtransfer.prompt import Prompt
from workers.core.arrays import ints
from workers.core.cache.manager import KVCacheManager
from workers.core.cache.pool import BlockPool
from workers.protocol.hashing import block_hashes
from workers.protocol.prefix_hits import longest_hit, longest_hits

FULL, WINDOW = PoolId("target", attention_spec(None)), PoolId("target", attention_spec(6))


def test_a_hash_covers_the_salt_and_every_earlier_token():
    tokens = list(range(14))
    hashes = block_hashes(Prompt(tokens), 4)
    assert len(hashes) == 3
    assert hashes[:2] == block_hashes(Prompt(tokens[:8]), 4)
    assert not set(hashes) & set(block_hashes(Prompt(tokens, "salt"), 4))
    assert not set(hashes) & set(block_hashes(Prompt([99, *tokens[1:]]), 4))
    assert len(set(block_hashes(Prompt([7] * 12), 4))) == 3


@pytest.mark.parametrize("seed", range(20))
def test_a_hit_is_the_longest_prefix_that_holds_in_every_window(seed):
    rng = random.Random(seed)
    for _ in range(50):
        hashes, limit = [bytes([i]) for i in range(12)], rng.randrange(49)
        windows = rng.sample([None, 1, 3, 4, 5, 9, 17], 3)
        caches = [
            {
                PoolId("m", attention_spec(w)): {h for h in hashes if rng.random() < 0.85}
                for w in windows
            }
            for _ in range(4)
        ]
        expected = Counter()
        for bit, pools in enumerate(caches):
            tokens = max(n for n in range(0, limit + 1, 4) if holds(n, pools, hashes))
            holders = {pool: stored.__contains__ for pool, stored in pools.items()}
            assert longest_hit(hashes, limit, holders, 4) == tokens
            expected[tokens] += 1 << bit
        together = {
            pool: lambda h, p=pool, cs=caches: sum((h in c[p]) << bit for bit, c in enumerate(cs))
            for pool in caches[0]
        }
        assert longest_hits(hashes, limit, together, 4, 0b1111) == expected


@pytest.mark.parametrize("stride", [1, 2, 5, 16, 100])
def test_a_stride_changes_no_hit_on_a_prefix_without_gaps(stride):
    hashes = [bytes([i]) for i in range(40)]
    holders = {
        PoolId("m", attention_spec(None)): lambda h: -1 << h[0] + 1
    }  # cache i has the first i blocks
    expected = {4 * i: 1 << i for i in range(37)} | {4 * 37: 0b1111 << 37}
    assert longest_hits(hashes, 150, holders, 4, (1 << 41) - 1, stride) == expected


@pytest.mark.parametrize("gap", [range(60, 61), range(99, 100), range(70, 75), range(0)])
def test_a_stride_finds_a_window_that_lacks_either_end_or_a_run_of_blocks(gap):
    hashes = [bytes([i]) for i in range(100)]
    holders = {PoolId("m", attention_spec(40 * 4 + 1)): lambda h: h[0] not in gap}
    assert longest_hits(hashes, 400, holders, 4, 1, stride=16) == {4 * min(gap, default=100): 1}


def holds(length, pools, hashes):
    return all(
        hashes[position // 4] in stored
        for pool, stored in pools.items()
        for position in range(length)
        if pool.spec.window is None or length - position < pool.spec.window
    )


def filled_table(pools, tokens):
    cache = KVCacheManager(pools, 4, 4)
    table = cache.new_table()
    assert table.grow(len(tokens))
    cache.storage.scheduled[table.row] = len(tokens)
    table.commit(len(tokens), block_hashes(Prompt(tokens), 4))
    return table


def blocks_of(table, count):
    return list(table.block_map(0, count, 4 * count)[FULL].values())


def test_eviction_takes_the_least_recently_used_and_a_prefix_last():
    pool = BlockPool(FULL, 4)
    old, new = [1] * 8, [2] * 8
    for tokens in old, new:
        filled_table([pool], tokens).release()
    KVCacheManager([pool], 4, 4).acquire_prefix(block_hashes(Prompt(old), 4), 8).release()
    pool.take_changes()
    evicted = [(pool.allocate(), *pool.take_changes())[1] for _ in range(4)]
    assert evicted == block_hashes(Prompt(new), 4)[::-1] + block_hashes(Prompt(old), 4)[::-1]


def test_blocks_that_leave_a_window_are_released_and_stay_reusable():
    pools = [BlockPool(FULL, 8), BlockPool(WINDOW, 8)]
    filled_table(pools, list(range(22))).slide()
    assert [(p.status().held, p.status().cached) for p in pools] == [(6, 0), (2, 4)]


def test_a_table_grows_in_every_pool_or_in_none():
    pools = [BlockPool(FULL, 8), BlockPool(WINDOW, 2)]
    assert not KVCacheManager(pools, 4, 4).new_table().grow(9)
    assert [pool.available for pool in pools] == [8, 2]


def test_a_fork_copies_only_the_partial_block_and_keeps_its_source_until_then():
    pool = BlockPool(FULL, 8)
    parent = filled_table([pool], list(range(6)))
    shared, partial = blocks_of(parent, 2)
    child = parent.fork()
    parent.release()
    assert child.grow(7)
    cache = KVCacheManager([pool], 4, 4, child._storage)
    copies = cache.take_copies(ints(child.row))
    (source,), (copy,) = copies[FULL]
    assert (source, blocks_of(child, 2)) == (partial, [shared, copy])
    assert pool.in_use(partial)
    assert cache.take_copies(ints(child.row)) == {}
    cache.release_sources(copies)
    assert not pool.in_use(partial)


def test_a_fork_that_ends_before_its_copy_lets_go_of_the_source():
    pool = BlockPool(FULL, 8)
    parent = filled_table([pool], list(range(6)))
    child = parent.fork()
    assert child.grow(7)
    parent.release()
    child.release()
    assert pool.available == 8
