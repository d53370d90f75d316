"""The process of a rank other than the first, without Ray."""

from tests.gpu.device import prepare
from workers.engine.startup import assemble
from workers.runner.parallel.follower import Follower


def follow(config, share, seat):
    prepare()
    Follower(assemble(config, share, seat)).run()
