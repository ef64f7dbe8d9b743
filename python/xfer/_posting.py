"""Keeps a collective that is being posted from reading its arrays before its turn.

An asynchronous collective is posted straight to the library if that can use its arrays as they are.
One that has to copy them first must wait for the calls before it, which may be writing them. So
every such copy is preceded by `require_turn`.
"""

import threading


class _Posting(threading.local):
    is_on = False


POSTING = _Posting()


class NeedsTurnError(Exception):
    """Ends an attempt to post a collective, which is then submitted as a function."""


def require_turn() -> None:
    if POSTING.is_on:
        raise NeedsTurnError
