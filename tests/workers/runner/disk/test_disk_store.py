"""The disk tier's files, under the store that a worker uses."""

import contextlib
import multiprocessing
import os
import queue
import random
import shutil
import stat
import subprocess
from hashlib import md5

import numpy as np
import pytest
from msgspec.structs import replace

from kvtransfer.cache_specs import attention_spec
from kvtransfer.layout import Layout, PoolId
from workers.config.errors import StartupError
from workers.core.cache.disk_tier import DiskBlock, DiskChanges, DiskJob, OnDisk
from workers.runner.disk import segments
from workers.runner.disk.segments import Folder
from workers.runner.disk.store import DiskStore

POOL = PoolId("target", attention_spec(None, head_dim=64))
LAYOUT = Layout("float32", 16, (POOL,), {"weights": "one"})
BLOCK_BYTES = LAYOUT.block_bytes()[POOL]
LIMIT = 1024 * BLOCK_BYTES  # so a segment has four slots
BATCH = 64


def hash_of(number):
    return md5(b"%d" % number).digest()


def contents_of(number):
    return np.frombuffer(random.Random(number).randbytes(BLOCK_BYTES), np.uint8)


class Store:
    def __init__(self, path, layout=LAYOUT, limit=LIMIT):
        self.buffers, self._events = np.zeros((BATCH, BLOCK_BYTES), np.uint8), queue.Queue()
        self.states, self.folder = {}, Folder(str(path), limit)
        self._store = DiskStore(self.folder, layout, {POOL: self.buffers}, self._on_event)
        self.close = self._store.close

    def write(self, numbers):
        for start in range(0, len(numbers), BATCH):
            batch = numbers[start : start + BATCH]
            self.buffers[: len(batch)] = list(map(contents_of, batch))
            self._run(True, batch)

    def read(self, numbers):
        """Those that are hits, each of which must be right."""
        hits = []
        for start in range(0, len(numbers), BATCH):
            missing = self._run(False, batch := numbers[start : start + BATCH]).missing
            for buffer, number in enumerate(batch):
                if DiskBlock(POOL, hash_of(number), buffer) not in missing:
                    assert np.array_equal(self.buffers[buffer], contents_of(number))
                    hits.append(number)
        return hits

    def files(self):
        return sorted(self.folder.path.glob("*-v1-*.kv"))

    def _run(self, is_write, numbers):
        blocks = [DiskBlock(POOL, hash_of(number), i) for i, number in enumerate(numbers)]
        self._store.start(DiskJob(0, is_write, blocks))
        return self._events.get(timeout=60)

    def _on_event(self, event):
        if isinstance(event, DiskChanges):
            self.states |= event.blocks[POOL]
        else:
            self._events.put(event)


@pytest.fixture
def open_store(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda *more, **options: stack.enter_context(
            contextlib.closing(Store(tmp_path, *more, **options))
        )


def bytes_in(folder):
    return sum(max(s.st_size, s.st_blocks * 512) for s in map(os.lstat, folder.iterdir()))


def test_workers_share_blocks_write_each_once_and_only_the_owner_can_read_them(open_store):
    first, second = open_store(), open_store()
    first.write(range(8))
    second.write(range(4, 12))
    assert open_store().read(range(14)) == second.read(range(14)) == list(range(12))
    assert len(first.files()) == 3
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (first.folder.path, *first.files())]
    assert modes == [0o700, 0o600, 0o600, 0o600]


def test_the_size_is_never_exceeded_and_the_oldest_go_first(open_store, monkeypatch):
    stores, sizes, allocate = [open_store(), open_store()], [], os.posix_fallocate

    def watched(*arguments):
        allocate(*arguments)
        sizes.append(bytes_in(stores[0].folder.path))

    monkeypatch.setattr(os, "posix_fallocate", watched)
    for start in range(0, 1200, 60):
        stores[start // 60 % 2].write(range(start, start + 60))
    hits = stores[1].read(range(1200))
    assert hits == list(range(hits[0], 1200)) and len(hits) > 900
    assert 0.99 * LIMIT < max(sizes) <= LIMIT
    states = [stores[1].states[hash_of(number)] for number in (0, hits[0], 1199)]
    assert states == [OnDisk.GONE, OnDisk.OLD, OnDisk.RECENT]
    stores[1].write(hits[:1])
    assert stores[1].states[hash_of(hits[0])] is OnDisk.RECENT
    assert bytes_in(open_store(limit=LIMIT // 4).folder.path) <= LIMIT // 4


def flip_a_bit(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def swap_two_blocks(path):
    data = path.read_bytes()
    rest, third, fourth = (data[a * BLOCK_BYTES or None : b and b * BLOCK_BYTES] for a, b in SPLITS)
    path.write_bytes(rest + fourth + third)


SPLITS = (0, -2), (-2, -1), (-1, None)


@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize(
    ("damage", "hits"),
    [
        (lambda path: flip_a_bit(path, -1), [0, 1, 2]),
        (lambda path: flip_a_bit(path, 0), [1, 2, 3]),
        (lambda path: flip_a_bit(path, 17), [1, 2, 3]),
        (swap_two_blocks, [0, 1]),
        (lambda path: os.truncate(path, path.stat().st_size - 1), [0, 1, 2]),
        (lambda path: os.truncate(path, 30), []),
        (lambda path: path.write_bytes(random.Random(0).randbytes(path.stat().st_size)), []),
        (lambda path: path.unlink(), []),
    ],
)
def test_damage_is_a_miss_and_the_blocks_are_written_again(open_store, damage, hits, is_running):
    store = open_store()
    store.write(range(4))
    damage(*store.files())
    store = store if is_running else open_store()
    assert store.read(range(4)) == hits
    store.write(range(4))
    assert store.read(range(4)) == [0, 1, 2, 3]


@pytest.mark.parametrize("change", [{"identity": {"weights": "two"}}, {"dtype": "other"}, {}])
def test_foreign_blocks_are_misses_even_under_our_name(open_store, monkeypatch, change):
    theirs = open_store()
    theirs.write(range(4))
    if not change:
        monkeypatch.setattr(segments, "FORMAT_VERSION", 2)
    monkeypatch.setattr(Layout, "block_bytes", lambda _: {POOL: BLOCK_BYTES})
    ours = open_store(replace(LAYOUT, **change))
    assert ours.read(range(4)) == []
    (path,) = theirs.files()
    kind = segments.Kind.of(replace(LAYOUT, **change), POOL).name
    shutil.copy(path, path.with_name(segments.Segment(1, kind, 4).name))
    assert open_store(replace(LAYOUT, **change)).read(range(4)) == []


def test_no_file_that_is_not_ours_is_touched(open_store, tmp_path):
    folder, ours = open_store().folder.path, segments.Segment(1, "v1-" + "0" * 32, 4).name
    others = [tmp_path / ours, folder / "notes.kv", folder / f"{ours}.bak", folder / "1-v1-0-4.kv"]
    for path in others:
        path.write_text("mine")
    (folder / ours).symlink_to(others[0])
    open_store(limit=8 * BLOCK_BYTES).write(range(30))
    assert [path.read_text() for path in (*others, folder / ours)] == ["mine"] * 5


@pytest.mark.parametrize("obstacle", ["file", "link"])
def test_a_folder_that_cannot_be_ours_is_refused(tmp_path, obstacle):
    if obstacle == "file":
        (tmp_path / "baton-kv").touch()
    else:
        (tmp_path / "baton-kv").symlink_to(tmp_path)
    with pytest.raises(StartupError, match="cannot use disk_cache_dir"):
        Folder(str(tmp_path), LIMIT)


def test_a_disk_that_fills_keeps_the_newest_blocks(tmp_path, caplog):
    mount = ["mount", "-t", "tmpfs", "-o", f"size={64 * BLOCK_BYTES}", "none", tmp_path]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("it needs the right to mount a tmpfs")
    try:
        with contextlib.closing(Store(tmp_path)) as store:
            with contextlib.suppress(OSError):
                (tmp_path / "other").write_bytes(bytes(LIMIT))
            store.write(range(4))
            assert store.read(range(4)) == store.files() == []
            assert "No space left" in caplog.text
            (tmp_path / "other").unlink()
            store.write(range(200))
            hits = store.read(range(200))
            assert hits == list(range(hits[0], 200)) and len(hits) > 40
    finally:
        subprocess.run(["umount", tmp_path], check=True)


def write_until_killed(path, fatal_call):
    calls, pwrite = iter(range(10**9)), os.pwrite

    def half_then_die(file, data, offset):
        if next(calls) == fatal_call:
            pwrite(file, data[: len(data) // 2 - 3], offset)
            os.kill(os.getpid(), 9)
        return pwrite(file, data, offset)

    os.pwrite = half_then_die
    Store(path).write(range(16))


@pytest.mark.parametrize(("fatal_call", "hits"), [(7, 4), (9, 5)], ids=["a block", "the table"])
def test_a_kill_in_the_middle_of_a_write_leaves_only_misses(open_store, tmp_path, fatal_call, hits):
    writer = multiprocessing.get_context("spawn").Process(
        target=write_until_killed, args=(tmp_path, fatal_call)
    )
    writer.start()
    writer.join()
    assert writer.exitcode == -9
    store = open_store()
    assert store.read(range(16)) == list(range(hits))
    store.write(range(16))
    assert store.read(range(16)) == list(range(16))
