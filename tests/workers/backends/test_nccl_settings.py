"""The environment in which NCCL starts."""

import os
from unittest import mock

import pytest

from workers.backends.collective import nccl_group
from workers.config.settings import RankInfo


@pytest.mark.parametrize(("asked", "used"), [({}, "0"), ({"NCCL_NVLS_ENABLE": "1"}, "1")])
def test_nvlink_sharp_is_off_unless_it_is_asked_for(tmp_path, asked, used):
    nccl = mock.Mock(side_effect=lambda *_: os.environ["NCCL_NVLS_ENABLE"])
    with (
        mock.patch.dict(os.environ, asked, clear=True),
        mock.patch("torch.distributed.ProcessGroupNCCL", nccl, create=True),
    ):
        assert nccl_group(RankInfo(0, 1, tmp_path)) == used
