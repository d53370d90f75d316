import os
import socket

import pytest

from kvtransfer import paths
from kvtransfer.paths import PathFinder, TransferPath, own_machine, tcp_bytes_sent
from tests.kvtransfer.test_nixl_transport import FULL, Side

SIZE = 1 << 20
BLOCKS = {FULL: [0, 1, 2, 3]}


@pytest.fixture
def make_side(monkeypatch):
    sides = []

    def make(name, transports="all"):
        monkeypatch.setenv("UCX_TLS", transports)
        sides.append(Side(name, 0))
        return sides[-1]

    yield make
    for side in sides:
        side.transport.close()


def test_each_peer_s_path_is_the_one_that_ucx_took_to_it(make_side, monkeypatch):
    """The writer's own settings allow both."""
    slow, near, writer = make_side("slow", "tcp"), make_side("near"), make_side("writer")
    expected = [(slow, "tcp"), (near, "shared memory")]
    for peer, path in expected:
        assert writer.write(peer, BLOCKS, BLOCKS).path == path
        assert peer.write(writer, BLOCKS, BLOCKS).path == path
    monkeypatch.delattr(paths, "tcp_bytes_sent")  # later writes must not look again
    for peer, path in expected:
        assert writer.write(peer, BLOCKS, BLOCKS).path == path


def test_the_other_sockets_of_the_process_are_not_counted():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
    ):
        inode = os.fstat(client.fileno()).st_ino
        assert inode not in tcp_bytes_sent()
        client.set_inheritable(True)
        assert inode in tcp_bytes_sent()


@pytest.fixture
def sockets(monkeypatch, tmp_path):
    sockets = {}
    monkeypatch.setattr(paths, "tcp_bytes_sent", sockets.copy)
    monkeypatch.setattr(paths, "RDMA_DEVICES", tmp_path)
    return sockets


@pytest.mark.parametrize("rival_first", [True, False])
def test_another_peer_s_tcp_is_not_taken_for_this_one_s(sockets, rival_first):
    finder, route, rival = (
        PathFinder(),
        TransferPath(own_machine(), False),
        TransferPath("far", False, "tcp"),
    )
    for handle in (1, 0) if rival_first else (0, 1):
        finder.begin(handle, (route, rival)[handle], SIZE)
    sockets[3] = SIZE
    assert (finder.end(1, True), finder.end(0, True)) == ("tcp", "")
    finder.begin(2, route, SIZE)
    assert finder.end(2, True) == "shared memory"


def test_the_ranks_own_traffic_is_not_taken_for_a_write(sockets):
    sockets[3] = 1
    finder = PathFinder()
    finder.begin(0, TransferPath(own_machine(), False), SIZE)
    sockets.update({3: 2 * SIZE, 4: 100})
    assert finder.end(0, True) == "shared memory"


def test_two_peers_that_both_fell_back_are_found_at_once(sockets):
    finder = PathFinder()
    for handle in 0, 1:
        finder.begin(handle, TransferPath("far", True), SIZE)
    sockets.update({4: SIZE, 5: SIZE})
    assert (finder.end(0, True), finder.end(1, True)) == ("tcp", "tcp")


@pytest.mark.parametrize(
    ("is_near", "rdma_bytes", "succeeded", "counts", "path"),
    [
        (True, 0, True, True, "cuda ipc"),
        (True, SIZE, True, True, "rdma"),
        (False, 0, True, True, "rdma"),
        (True, 0, False, True, ""),
        (True, 0, True, False, "unknown"),
    ],
)
def test_a_write_from_a_gpu_that_no_socket_saw(
    sockets, tmp_path, is_near, rdma_bytes, succeeded, counts, path
):
    counter = tmp_path / "mlx5_0/ports/1/counters/port_xmit_data"
    counter.parent.mkdir(parents=True)
    counter.write_text("7\n")
    finder = PathFinder()
    sockets[3] = int(counts)
    finder.begin(0, TransferPath(own_machine() if is_near else "far", True), SIZE)
    counter.write_text(f"{7 + rdma_bytes // 4}\n")
    assert finder.end(0, succeeded) == path
