"""Alembic's own command line and templates, in a project that it has just made."""

import asyncio
import subprocess
import sys

import pytest
from alembic.config import CommandLine
from sqlalchemy import inspect

from onceward.core.runner import run_sync
from onceward.db.upkeep import require_tables
from tests.sqlalchemy.engines import App, engine_url

REVISION = """
import onceward.alembic

revision, down_revision = "{}", {!r}
upgrade, downgrade = onceward.alembic.upgrade, {}
"""
MODELS = """
import sqlalchemy as sa

target_metadata = sa.MetaData()
sa.Table("orders", target_metadata, sa.Column("id", sa.Integer))
"""


@pytest.mark.parametrize(
    ("engine", "database"),
    [("pysqlite", "sqlite"), ("psycopg", "postgres"), ("asyncpg", "postgres"), ("pymysql", "mysql")],
)
async def test_the_tables_live_in_an_applications_revisions(tmp_path, capsys, engine, database, database_url):
    async def alembic(*arguments):
        # In a thread, because the async template starts an event loop.
        await asyncio.to_thread(CommandLine().main, ["-c", str(tmp_path / "alembic.ini"), *arguments])
        return capsys.readouterr().out

    def replace(file, old, new):
        text = (tmp_path / file).read_text()
        assert old in text
        (tmp_path / file).write_text(text.replace(old, new))

    async with App(engine, database_url) as app:
        await alembic(
            "init", "--template", "async" if app.is_async else "generic", str(tmp_path / "migrations")
        )
        url = engine_url(engine, database_url).render_as_string(hide_password=False).replace("%", "%%")
        replace("alembic.ini", "driver://user:pass@localhost/dbname", url)
        replace("migrations/env.py", "target_metadata = None", MODELS)
        replace(
            "migrations/env.py", "fileConfig(config.config_file_name)", "pass"
        )  # leaves pytest its loggers
        versions = tmp_path / "migrations" / "versions"
        (versions / "a.py").write_text(REVISION.format("a", None, "onceward.alembic.downgrade"))
        (versions / "b.py").write_text(REVISION.format("b", "a", "lambda: None"))  # as after a new release

        assert app.once.migration_sql() in await alembic("upgrade", "a", "--sql")
        await alembic("upgrade", "head")
        checking = require_tables(app.once._store)
        await (checking if app.is_async else app.call(run_sync, checking))
        await app.call(lambda: app.done(app.once.preconditions()))
        assert [(await app.run(lambda conn: None, "k")).replayed for _ in range(2)] == [False, True]

        generate = ["revision", "--autogenerate", "--rev-id", "c", "-m", "orders"]
        if database == "sqlite":  # in a process where nothing but the revision imports Onceward
            subprocess.run([sys.executable, "-m", "alembic", *generate], cwd=tmp_path, check=True)
        else:
            await alembic(*generate)
        generated = (versions / "c_orders.py").read_text()
        assert "create_table('orders'" in generated
        assert "onceward" not in generated

        await alembic("downgrade", "base")
        assert await app.call(lambda: inspect(app.engine).get_table_names()) == ["alembic_version"]
        await alembic("upgrade", "a")  # nothing was left in its way


@pytest.fixture
def database_url(request, database):
    return request.getfixturevalue(f"{database}_url")
