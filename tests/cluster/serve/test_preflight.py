"""What `baton serve` refuses before it fetches weights or starts Ray."""

import pytest

from cluster.config.settings import parse_config
from cluster.serve.preflight import prepare
from workers.config.errors import StartupError


@pytest.mark.parametrize(
    ("gpus", "message"), [(0, "sees no GPU"), (2, "would need 8 GPUs, and this machine has 2$")]
)
def test_too_few_gpus_are_refused_before_the_model_is_looked_for(
    monkeypatch, tmp_path, gpus, message
):
    monkeypatch.setattr("torch.cuda.is_available", lambda: gpus > 0)
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    with pytest.raises(StartupError, match=message):
        prepare(parse_config({"model": str(tmp_path), "device": "cuda", "tensor_parallel": 4}))


@pytest.mark.parametrize("setting", ["tensor_parallel", "decode_tensor_parallel"])
def test_a_tp_size_that_does_not_divide_is_refused_by_the_setting_that_gave_it(tiny, setting):
    with pytest.raises(StartupError, match=f"^{setting} is 4, which cannot divide"):
        prepare(parse_config({"model": tiny("llama"), "device": "cpu", setting: 4}))
