"""Hand-offs between workers in separate processes on one GPU, which go by CUDA IPC.

A decode worker here takes more than half of the GPU, so nothing else may run on it meanwhile.
"""

import queue
import re
import time
from itertools import count

import pytest
import torch

from kvtransfer.paths import CUDA_IPC, UNKNOWN
from kvtransfer.prompt import Prompt
from tests.gpu.device import IS_EMULATED
from tests.kvtransfer.remote import Remote
from tests.support.models import llama, prompt_of, save_model
from tests.support.reference import assert_same
from workers.protocol.mailbox import Mailbox
from workers.protocol.messages import Generate, Report, Subscribe, ToIngress
from workers.protocol.requests import Request, SamplingParams

DECODE_SHARE = 0.6  # so a replacement cannot have all of it beside its predecessor's pools
SMALL_POOLS = {"kv_cache_tokens": 1024}
GIVE_UP_S = 120 if IS_EMULATED else 20  # minutes on a card are scarce


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """On a card it has 128 KiB of KV for each token, so that memory alone bounds its pools."""
    if IS_EMULATED:
        config = llama(max_position_embeddings=128)
    else:
        heads = {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 128}
        config = llama(num_hidden_layers=8, max_position_embeddings=8192, **heads)
    folder = tmp_path_factory.mktemp("model")
    save_model(config, folder)
    return str(folder)


class Ingress:
    """Starts workers and sends them requests. It tells no worker of another's death."""

    def __init__(self, model):
        self._model = model
        self._workers = []
        self._numbers = count()
        self._inbox = queue.Queue()
        self._mailbox = Mailbox("test", "127.0.0.1", ToIngress, lambda *mail: self._inbox.put(mail))

    def start(self, role, environment=None, **settings):
        # In float32 no kernel needs compiling, and the comparison with `transformers` is tight.
        common = {"model": self._model, "device": "cuda", "dtype": "float32"}
        settings = common | {"max_batch_tokens": 64} | settings
        share = DECODE_SHARE if role == "decode" else 1 - DECODE_SHARE
        factory = "tests.gpu.worker_process:WorkerProcess"
        self._workers.append(Remote(factory, role, share, settings, environment=environment))
        return self._workers[-1]

    def assert_hand_off(self, prefill, decode):
        """A prompt of two chunks is prefilled on one worker, and answered right by the other."""
        sender, receiver = prefill.call("info").address, decode.call("info").address
        number = next(self._numbers)
        request = Request(
            f"r{number}", Prompt(prompt_of(100, number)), 6, SamplingParams(logprobs=0)
        )
        self._mailbox.send(receiver, Subscribe())
        self._mailbox.send(receiver, Generate(request, {0: []}, prefill_on=sender))
        outputs = []
        while not (outputs and outputs[-1].finish):
            peer, message = self._inbox.get(timeout=GIVE_UP_S)
            if peer == receiver:
                assert isinstance(message, Report), message
                outputs += message.each_output()
        assert outputs[0].start.prefilled_on == sender.name
        samples = [sample for output in outputs for sample in output.samples]
        tokens, logprobs = [s.token for s in samples], [s.logprob for s in samples]
        assert len(tokens) == request.max_tokens
        assert_same(self._model, request.prompt.tokens, tokens, logprobs)

    def close(self):
        for worker in self._workers:
            worker.kill()
        self._mailbox.close()


@pytest.fixture
def ingress(model):
    torch.cuda.empty_cache()  # what earlier tests left in this process
    ingress = Ingress(model)
    yield ingress
    ingress.close()


def test_a_dead_decode_workers_replacement_has_the_same_capacity_and_takes_a_hand_off(ingress):
    prefill, decode = ingress.start("prefill", **SMALL_POOLS), ingress.start("decode")
    ingress.assert_hand_off(prefill, decode)
    capacity = decode.call("info").capacity
    decode.kill()
    replacement = ingress.start("decode")
    assert replacement.call("info").capacity == capacity
    ingress.assert_hand_off(prefill, replacement)


@pytest.mark.needs_card("only a driver keeps one process's memory allocated for another")
def test_a_dead_decode_workers_memory_comes_back_while_its_sender_lives(ingress):
    prefill = ingress.start("prefill", **SMALL_POOLS)
    prefill.call("info")
    free_before, total = torch.cuda.mem_get_info()
    decode = ingress.start("decode")
    ingress.assert_hand_off(prefill, decode)
    assert free_before - torch.cuda.mem_get_info()[0] > total / 3
    decode.kill()
    slack = 1 << 30  # the sender has since loaded kernels and run steps
    deadline_s = time.monotonic() + GIVE_UP_S
    while (missing := free_before - torch.cuda.mem_get_info()[0]) > slack:
        assert time.monotonic() < deadline_s, f"{missing / 2**30:.1f} GiB is still allocated"
        time.sleep(0.1)
    assert prefill.call("status").transfers_done == 1


@pytest.mark.needs_card("the emulated GPU has neither CUDA IPC nor PyTorch's allocators")
@pytest.mark.parametrize(
    "allocator",
    [
        {},
        {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
        {"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"},
    ],
    ids=["default", "expandable_segments", "cudaMallocAsync"],
)
def test_kv_moves_by_cuda_ipc_whatever_allocator_is_asked_for(ingress, capfd, allocator):
    logging = {"UCX_PROTO_INFO": "y", "UCX_LOG_FILE": "stderr"}  # a file would be buffered
    prefill = ingress.start("prefill", allocator | logging, **SMALL_POOLS)
    decode = ingress.start("decode", allocator, **SMALL_POOLS)
    ingress.assert_hand_off(prefill, decode)
    (link,) = prefill.call("status").links
    # A sandbox's kernel lacks the counters that name the path, so UCX's own account is read too.
    assert link.path in (CUDA_IPC, UNKNOWN)
    protocols = capfd.readouterr().err
    assert re.search(r"zero-copy.*cuda_ipc", protocols), protocols[-4000:]
    assert "KV pool cannot be" not in protocols, protocols[-4000:]
