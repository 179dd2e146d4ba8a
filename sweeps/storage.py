"""Where a study lives: a journal file, or a PostgreSQL database that several machines share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from optuna.exceptions import StorageInternalError
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend
from sqlalchemy import create_engine, make_url, text
from sqlalchemy.engine import URL
from sqlalchemy.exc import SQLAlchemyError

from datamodules.errors import UsageError

ADVISORY_LOCK = 0x6E657874


class Storage:
    """A study's storage, and a lock that all its workers share. The system frees the lock of one that is killed."""

    def __init__(self, folder: Path, url: str | None) -> None:
        self.folder = folder
        self.url = _parse_url(url) if url else None
        self.backend: BaseStorage
        with self.explaining_errors():
            if self.url:
                self._engine = create_engine(self.url, connect_args={"connect_timeout": 10}, pool_pre_ping=True)
                with self.locked():  # two first workers would both create the tables
                    self.backend = RDBStorage(self.url.render_as_string(hide_password=False), {"pool_pre_ping": True})
            else:
                lock = FileLock(folder / "journal.lock")
                journal = JournalFileBackend(str(folder / "journal.log"), lock)  # type: ignore[arg-type]
                self.backend = JournalStorage(journal)

    def __str__(self) -> str:
        """Where the study is stored, without the user and the password."""
        if not self.url:
            return str(self.folder / "journal.log")
        public_url = URL.create("postgresql", host=self.url.host, port=self.url.port, database=self.url.database)
        return public_url.render_as_string()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the lock that all the study's workers share."""
        if self.url:
            with self._engine.begin() as connection:
                connection.execute(text("select pg_advisory_xact_lock(:key)"), {"key": ADVISORY_LOCK})
                yield
        else:
            with FileLock(self.folder / "study.lock"):
                yield

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Turns a database error into a one-line `UsageError` that shows no password."""
        try:
            yield
        except (SQLAlchemyError, StorageInternalError) as error:
            driver_error = getattr(error, "orig", None) or error
            cause = self._without_passwords(str(driver_error).splitlines()[0])
            raise UsageError(f"Cannot use the storage {self}: {cause}") from None

    def _without_passwords(self, message: str) -> str:
        if not self.url:
            return message
        for password in (self.url.password, self.url.query.get("password"), os.getenv("PGPASSWORD")):
            if password:
                message = message.replace(str(password), "***")
        return message


def _parse_url(text: str) -> URL:
    advice = "--storage takes postgresql://USER:PASSWORD@HOST/DATABASE, with any @ in the password written as %40."
    try:
        url = make_url(text)
    except (SQLAlchemyError, ValueError):
        raise UsageError(advice) from None
    if url.get_backend_name() not in ("postgresql", "postgres") or text.count("@") > 1:
        raise UsageError(advice)
    try:
        import psycopg  # noqa: F401
    except ImportError:
        raise UsageError('PostgreSQL needs the extra `postgres`: pip install ".[postgres]"') from None
    return url.set(drivername="postgresql+psycopg")
