import asyncio
import threading

from opprofd.daemon.access.caller import CALLER, AccessRole, Caller
from opprofd.daemon.access.shares import ThreadsByUser, UserCalls
from tests.support.jobs import PATIENCE_S


def test_one_users_stuck_calls_hold_up_nobody_else():
    release = threading.Event()

    async def call(uid, function):
        CALLER.set(Caller(AccessRole.CONTROL, "", uid))
        return await asyncio.to_thread(function)

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadsByUser())
        stuck = [asyncio.create_task(call(1, release.wait)) for _ in range(64)]
        try:
            others = asyncio.gather(*(call(uid, lambda: "done") for uid in (2, None)))
            assert await asyncio.wait_for(others, PATIENCE_S) == ["done", "done"]
        finally:
            release.set()
        assert all(await asyncio.gather(*stuck))

    asyncio.run(main())


def test_a_flood_of_audited_calls_is_slowed_for_that_user_only(monkeypatch):
    waits = []

    async def sleep(seconds):
        waits.append(seconds)

    async def main():
        calls = UserCalls(256)
        for uid in [1] * 1000 + [2]:
            await calls.pace(uid)

    monkeypatch.setattr(asyncio, "sleep", sleep)
    asyncio.run(main())
    assert max(waits[:200]) <= 0 < waits[999] and waits[1000] <= 0
