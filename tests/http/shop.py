"""A small database for tests that build their application in the process."""

import contextlib

from sqlalchemy import create_engine, text

from onceward import Onceward

KEY = {"Idempotency-Key": "k"}


class Shop:
    def __init__(self, url, *, migrated=True, **pooling):
        self.url = url.replace("postgresql:", "postgresql+psycopg:")
        self.engine = create_engine(self.url, **pooling)
        self.once = Onceward(self.engine)
        self.observer = create_engine(self.url)  # it never joins a request
        with self.engine.begin() as connection:
            connection.execute(text("CREATE TABLE notes (note text)"))
        if migrated:
            self.once.migrate()

    @property
    def notes(self):
        """What is really committed."""
        with self.observer.connect() as connection:
            return sorted(connection.scalars(text("SELECT note FROM notes")))

    def close(self):
        self.engine.dispose()
        self.observer.dispose()


def open_shop(url, **options):
    return contextlib.closing(Shop(url, **options))


def note(what):
    return text("INSERT INTO notes VALUES (:note)").bindparams(note=what)
