"""Counts the calls of a method, which still runs."""

from unittest import mock


def spy_on(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))
