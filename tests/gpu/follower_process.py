"""The process of a rank other than the first, without Ray."""

from tests.gpu.device import prepare
from workers.engine.startup import load_rank
from workers.runner.parallel.follower import Follower


def follow(config, resources, rank_info):
    prepare()
    Follower(load_rank(config, resources, rank_info)).run()
