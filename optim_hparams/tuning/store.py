"""The database of runs, which any number of workers share."""

from __future__ import annotations

import os
import socket
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import optuna
import sqlalchemy
from optuna.trial import FrozenTrial, TrialState

from .._errors import ConfigError

DATABASE = "runs.db"
_HEARTBEAT_SECONDS, _SECONDS_UNTIL_DEAD = 10, 60
_ATTEMPTS = 3  # workers that start together race to create the tables


def url_for(folder: Path) -> str:
    return sqlalchemy.URL.create("sqlite", database=str((folder / DATABASE).resolve())).render_as_string()


@contextmanager
def optuna_is_quiet() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(level)


@contextmanager
def connected(url: str) -> Iterator[optuna.storages.RDBStorage]:
    """No message shows the URL's password."""
    try:
        parts = sqlalchemy.make_url(url)
    except (sqlalchemy.exc.ArgumentError, ValueError):
        raise ConfigError("expected a database's URL, such as postgresql://user@host/name", ["storage"]) from None
    if "@" in (parts.host or ""):  # the rest of the password would be taken for the host, and shown
        raise ConfigError("write an @ in the password as %40", ["storage"])
    options = {"connect_args": {"timeout": 60}} if parts.get_backend_name() == "sqlite" else {"pool_pre_ping": True}
    for attempt in range(_ATTEMPTS):
        try:
            storage = optuna.storages.RDBStorage(
                url, options, heartbeat_interval=_HEARTBEAT_SECONDS, grace_period=_SECONDS_UNTIL_DEAD
            )
            break
        except Exception as error:  # drivers raise anything
            problem = str(error.__cause__ or error).partition("\n")[0]
            time.sleep(0.3 * attempt)
    else:
        for secret in filter(None, (parts.password, *parts.normalized_query.get("password", ()))):
            problem = problem.replace(secret, "***").replace(quote(secret, safe=""), "***")
        raise ConfigError(f"cannot open the database {parts.database}: {problem}", ["storage"])
    try:
        yield storage
    finally:
        storage.remove_session()
        storage.engine.dispose()


def this_worker() -> list[str | int]:
    return [socket.gethostname(), os.getpid()]


def give_up_dead_runs(study: optuna.Study) -> None:
    """Fail the runs of a worker that was killed. On another machine, only its stopped heartbeat shows that."""
    optuna.storages.fail_stale_trials(study)
    for trial in study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
        host, process = trial.user_attrs.get("worker", [None, 0])
        if host == socket.gethostname() and not _is_alive(process):
            with suppress(optuna.exceptions.UpdateFinishedTrialError):  # another worker was quicker
                study.tell(trial.number, state=TrialState.FAIL, skip_if_finished=True)


def _is_alive(process: int) -> bool:
    try:
        if os.name == "posix":  # elsewhere this call would end the process
            os.kill(process, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def slots_of(trials: Sequence[FrozenTrial]) -> dict[int, int]:
    """Each trial's place in the budget, by its number. A failed one gives up its place.

    Trials that have only just begun take the free places in order, so workers agree without a lock.
    """
    live = [trial for trial in trials if trial.state != TrialState.FAIL]
    slots = {trial.number: trial.user_attrs["slot"] for trial in live if "slot" in trial.user_attrs}
    taken = set(slots.values())
    free = (slot for slot in range(len(live)) if slot not in taken)
    return slots | {trial.number: next(free) for trial in live if trial.number not in slots}
