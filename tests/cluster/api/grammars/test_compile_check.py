"""The child process that compiles a client's grammar."""

import asyncio
import subprocess

import pytest

from cluster.api.grammars import compile_check
from cluster.api.grammars.builders import check_compiles
from cluster.api.grammars.compile_scope import compile_scope
from cluster.api.protocol.errors import ClientGone


def test_a_compile_check_ends_when_its_client_leaves(monkeypatch):
    children, popen = [], subprocess.Popen

    async def leave_during_a_compile_check():
        loop, has_started = asyncio.get_running_loop(), asyncio.Event()

        def endless_compile(command, **options):
            children.append(popen([command[0], "-c", "import signal; signal.pause()"], **options))
            loop.call_soon_threadsafe(has_started.set)
            return children[-1]

        monkeypatch.setattr(compile_check.subprocess, "Popen", endless_compile)
        with compile_scope(has_started.wait) as scope:
            await asyncio.to_thread(scope.run, check_compiles, "guided_json", "never seen")

    with pytest.raises(ClientGone):
        asyncio.run(leave_during_a_compile_check())
    assert [child.poll() for child in children] == [-9]
