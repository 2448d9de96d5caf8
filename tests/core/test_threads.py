import asyncio
import multiprocessing
import threading

import pytest

from onceward.core import threads
from onceward.core.runner import ThreadedRunner
from tests.support.processes import wait_until


async def test_no_more_threads_run_than_allowed_and_every_job_gets_one():
    runner, release, seen = ThreadedRunner(3), threading.Event(), set()

    async def job(number):
        seen.add(threading.get_ident())
        release.wait(60)
        return number

    jobs = asyncio.gather(*(runner.io(job(number)) for number in range(50)))
    while len(seen) < 3:
        await asyncio.sleep(0.001)
    release.set()
    assert await jobs == list(range(50))
    assert len(seen) == 3


async def test_a_job_that_arrives_as_its_thread_retires_is_not_lost(monkeypatch):
    monkeypatch.setattr(threads, "_IDLE_S", 0.0001)
    runner = ThreadedRunner(1)

    async def job():
        return threading.current_thread()

    async with asyncio.timeout(60):
        used = {await runner.io(job()) for _ in range(1000)}
    wait_until(lambda: not any(each.is_alive() for each in used), what="idle threads to end")
    assert await runner.io(job()) not in used


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_forked_process_starts_threads_of_its_own():
    runner = ThreadedRunner(1)

    async def job():
        pass

    def visit():
        asyncio.run(runner.io(job()))

    visit()
    child = multiprocessing.get_context("fork").Process(target=visit)
    child.start()
    child.join(20)
    child.kill()
    child.join()
    assert child.exitcode == 0


async def test_a_cancelled_caller_waits_for_its_thread_and_errors_reach_the_caller():
    runner, release, finished = ThreadedRunner(1), threading.Event(), []

    async def job():
        release.wait(60)
        finished.append(True)
        raise LookupError

    caller = asyncio.create_task(runner.io(job()))
    for _ in range(3):
        await asyncio.sleep(0.001)
        caller.cancel()
    assert not caller.done()
    release.set()
    await asyncio.wait([caller])
    assert caller.cancelled() and finished
    with pytest.raises(LookupError):
        await runner.io(job())
