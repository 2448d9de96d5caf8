"""Forks processes that migrate: `python -m tests.databases.migrators race|crash URL CLAIM FOLDER`."""

import multiprocessing
import os
import signal
import sys
from pathlib import Path

from onceward import Migrations, Onceward

RACERS = 8
FORK = multiprocessing.get_context("fork")


def migrate(once, shop, barrier):
    barrier.wait(60)
    once.migrate(shop)
    once.run(lambda connection: None, scope="s", operation="o", key=os.getpid())


def die_after(once, shop, fatal):
    driver = once._store.driver
    connect = driver.connect

    async def connect_doomed(**options):
        link = await connect(**options)
        execute = link.execute

        async def execute_and_die(sql, params=None):
            count = await execute(sql, params)
            if sql == fatal:
                os.kill(os.getpid(), signal.SIGKILL)
            return count

        link.execute = execute_and_die
        return link

    driver.connect = connect_doomed
    once.migrate(shop)


def exit_codes(*calls):
    processes = [FORK.Process(target=function, args=arguments) for function, *arguments in calls]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def main(trial, url, claim, folder):
    once, shop = Onceward(url, claim=claim, lock_timeout=60), Migrations("shop", Path(folder))
    if trial == "race":
        assert exit_codes(*[(migrate, once, shop, FORK.Barrier(RACERS))] * RACERS) == [0] * RACERS
        return
    # Each process gets one statement further than the last, on whatever that one left.
    for statement in once.migration_sql(shop).split(";\n\n")[:-1]:
        assert exit_codes((die_after, once, shop, statement)) == [-signal.SIGKILL], statement


if __name__ == "__main__":
    main(*sys.argv[1:])
