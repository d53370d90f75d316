"""How long a sender keeps a peer's GPU pools mapped: real NIXL and UCX, on a stand-in driver."""

import shutil
import subprocess
import time
from pathlib import Path

import pytest

from kvtransfer.nixl_transport import MAX_GPU_COPY_WAIT_S
from kvtransfer.paths import CUDA_IPC, UNKNOWN
from kvtransfer.transport import AgentReplaced
from tests.emulated_gpu.ipc_driver.peer import POOLS
from tests.kvtransfer.remote import Remote
from tests.support.requirements import require

SENT = 7  # the value of every byte in a sender's pools


@pytest.fixture(scope="module")
def driver_folder(tmp_path_factory):
    require(shutil.which("cc"), "the stand-in driver needs a C compiler")
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).parents[1] / "emulated_gpu" / "ipc_driver" / "driver.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", source], check=True)
    (folder / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    return folder


@pytest.fixture
def start_peer(driver_folder, monkeypatch):
    monkeypatch.delenv("UCX_CUDA_IPC_CACHE", raising=False)
    peers = []

    def start(fill=0, **settings):
        # UCX fills its cache of memory types by hooking the CUDA runtime, and there is none here.
        environment = {"LD_LIBRARY_PATH": str(driver_folder), "UCX_MEMTYPE_CACHE": "n"} | settings
        factory = "tests.emulated_gpu.ipc_driver.peer:Peer"
        peers.append(Remote(factory, f"peer-{len(peers)}", fill, environment=environment))
        return peers[-1]

    yield start
    for peer in peers:
        peer.kill()


def write(sender, receiver, block=0):
    """Write one block of each pool, check that it arrived, and return the receiver's contact."""
    contact = receiver.call("contact")
    ended = sender.call("write", contact, block)
    assert ended.error is None
    assert ended.path in (CUDA_IPC, UNKNOWN)
    assert receiver.call("values_in", block) == {SENT}
    return contact


def wait_for_counter(peer, name, expected):
    deadline_s = time.monotonic() + 20
    while (value := peer.call("counter", name)) != expected:
        assert time.monotonic() < deadline_s, f"{name} is {value}, not {expected}"
        time.sleep(0.01)


def test_each_pool_is_mapped_once_and_unmapped_when_its_dead_owner_is_forgotten(start_peer):
    """UCX treats the first peer on a GPU differently from later ones, so there are several."""
    sender = start_peer(SENT)
    for lives in 1, 2, 3:
        receiver = start_peer()
        for block in range(4):
            contact = write(sender, receiver, block)
        assert sender.call("counter", "opens") == lives * len(POOLS)
        assert sender.call("counter", "copies") == lives * len(POOLS) * 4
        assert receiver.call("counter", "opens") == 0
        receiver.kill()
        sender.call("forget", contact)
        wait_for_counter(sender, "mappings", 0)


def test_with_its_cache_on_ucx_never_unmaps_a_dead_peer(start_peer):
    """This is UCX's default, which an operator can still ask for."""
    sender, receiver = start_peer(SENT, UCX_CUDA_IPC_CACHE="y"), start_peer()
    contact = write(sender, receiver)
    receiver.kill()
    sender.call("forget", contact)
    sender.call("replace_agent")
    assert sender.call("counter", "mappings") == len(POOLS)


def test_forgetting_one_peer_leaves_the_others_mapped(start_peer):
    sender, forgotten, kept = start_peer(SENT), start_peer(), start_peer()
    contact = write(sender, forgotten)
    write(sender, kept)
    sender.call("forget", contact)
    wait_for_counter(sender, "mappings", len(POOLS))
    write(sender, kept, 1)
    assert sender.call("counter", "opens") == 2 * len(POOLS)
    write(sender, forgotten, 1)  # it was only silent for a while


def test_a_pool_stays_mapped_under_a_copy_and_no_longer(start_peer):
    sender, receiver = start_peer(SENT), start_peer()
    contact = write(sender, receiver)
    sender.call("stall_copies", True)
    sender.call("start_write", contact, 1)
    wait_for_counter(sender, "copies", 2 * len(POOLS))
    receiver.kill()
    sender.call("forget", contact)
    time.sleep(0.5)
    assert sender.call("counter", "mappings") == len(POOLS)
    sender.call("stall_copies", False)
    wait_for_counter(sender, "mappings", 0)


def test_a_write_to_a_dead_peer_leaves_nothing_mapped(start_peer):
    sender, known, unknown = start_peer(SENT), start_peer(), start_peer()
    for receiver, contact in (known, write(sender, known)), (unknown, unknown.call("contact")):
        receiver.kill()
        sender.call("write", contact, 1)
        sender.call("forget", contact)
        wait_for_counter(sender, "mappings", 0)
    write(sender, start_peer())


def test_a_sender_that_replaces_its_agent_unmaps_its_peers(start_peer):
    sender, receiver = start_peer(SENT), start_peer()
    write(sender, receiver)
    assert isinstance(sender.call("replace_agent"), AgentReplaced)
    assert sender.call("counter", "mappings") == 0
    write(sender, receiver, 1)
    write(sender, receiver, 2)
    assert sender.call("counter", "opens") == 2 * len(POOLS)


def test_an_agent_is_replaced_only_after_its_copies_have_ended(start_peer):
    sender, receiver = start_peer(SENT), start_peer()
    contact = write(sender, receiver)
    sender.call("stall_copies", True)
    sender.call("start_write", contact, 1)
    sender.call("start_replacing_agent")
    wait_for_counter(sender, "copies", 2 * len(POOLS))
    time.sleep(MAX_GPU_COPY_WAIT_S / 10)
    sender.call("stall_copies", False)
    assert sender.call("next_event").error is None
    assert isinstance(sender.call("next_event"), AgentReplaced)
    assert sender.call("counter", "mappings") == 0


def test_a_copy_that_hangs_does_not_keep_an_agent_from_being_replaced(start_peer):
    sender, receiver = start_peer(SENT), start_peer()
    contact = write(sender, receiver)
    sender.call("stall_copies", True)
    sender.call("start_write", contact, 1)
    sender.call("start_replacing_agent")
    assert sender.call("next_event").may_still_arrive
    assert isinstance(sender.call("next_event"), AgentReplaced)


def test_a_receiver_that_replaced_its_agent_is_unmapped_like_any_other(start_peer):
    sender, receiver = start_peer(SENT), start_peer()
    write(sender, receiver)
    receiver.call("replace_agent")
    contact = write(sender, receiver, 1)
    assert sender.call("counter", "mappings") == len(POOLS)
    sender.call("forget", contact)
    wait_for_counter(sender, "mappings", 0)
