"""Several workers on one search. Set OPTIM_HPARAMS_TEST_STORAGE to an empty database's URL to try a real server."""

import os
import subprocess
import sys
import time
from collections import Counter

import pytest

from optim_hparams import ConfigError, tune
from optim_hparams.tuning import folder
from tests.helpers import environment, on_threads
from tests.tuning.objectives import bowl, broken, logged_bowl

SEARCH = {"search": {"optimizers": ["adamw", "lion"], "trials": 8, "seeds": 2}}
BUDGET = {("adamw", False): 8, ("adamw", True): 2, ("lion", False): 8, ("lion", True): 2}

pytestmark = pytest.mark.filterwarnings("ignore:.*edge of its range")


@pytest.fixture(autouse=True)
def _undrawn(monkeypatch):
    monkeypatch.setattr(folder, "plot_search", lambda *_: None)


@pytest.fixture
def calls(tmp_path, monkeypatch):
    monkeypatch.setenv("CALLS", str(path := tmp_path / "calls"))
    path.touch()
    return lambda: [line.split() for line in path.read_text().splitlines()]


def test_processes_share_the_budget_and_the_threads(tmp_path, calls):
    with on_threads(4):
        result = tune(SEARCH, logged_bowl, tmp_path / "search", jobs=2)
    assert Counter((run.optimizer, run.is_fresh) for run in result.runs) == BUDGET
    assert (len(calls()), {threads for _, threads in calls()}) == (20, {"2"})
    assert str(os.getpid()) not in {process for process, _ in calls()}


def test_an_error_in_a_process_stops_the_search_with_its_traceback(tmp_path):
    with pytest.raises(KeyError, match="own mistake") as raised:
        tune({"optimizer": "adamw"}, broken, tmp_path, jobs=2)
    assert "in broken" in str(raised.value.__cause__)
    assert (tmp_path / "runs.csv").read_text().count("finished") == 2
    with pytest.raises(ConfigError, match="at the top of a module"):
        tune(SEARCH, lambda recipe, seed: 0, tmp_path, jobs=2)


def test_a_worker_that_is_killed_loses_no_finished_run_and_the_budget_is_kept(tmp_path, calls):
    url = os.environ.get("OPTIM_HPARAMS_TEST_STORAGE", f"sqlite:///{tmp_path / 'shared.db'}")
    code = f"import sys, optim_hparams, tests.tuning.objectives as o; optim_hparams.tune({SEARCH}, o.logged_bowl, "
    command = [sys.executable, "-c", f"{code}sys.argv[1], storage=sys.stdin.read())", tmp_path / "first/search"]
    other = subprocess.Popen(command, env=environment(HANGS_AT=4), stdin=subprocess.PIPE, stderr=subprocess.DEVNULL)

    def kills_the_other(recipe, seed):
        if len(calls()) == 9:
            other.kill(), other.wait()
        return logged_bowl(recipe, seed)

    try:
        with other.stdin:
            other.stdin.write(url.encode())
        while len(calls()) < 4 and other.poll() is None:
            time.sleep(0.1)
        result = tune(SEARCH, kills_the_other, tmp_path / "second/search", storage=url)
    finally:
        other.kill()
    assert Counter((run.optimizer, run.is_fresh) for run in result.runs) == BUDGET
    assert Counter(process for process, _ in calls()) == {str(other.pid): 4, str(os.getpid()): 20 - 3}


@pytest.mark.parametrize("url", ["nosuchdriver://me:s3cret@host/db", "me:s3cret", "postgresql://me:a@s3cret@host/db"])
def test_a_password_reaches_no_message_and_a_wrong_url_leaves_no_folder(url, tmp_path, capfd):
    with pytest.raises(ConfigError, match="storage") as raised:
        tune(SEARCH, bowl, tmp_path / "search", storage=url)
    assert "s3cret" not in str(raised.getrepr(style="native").reprtraceback) + "".join(capfd.readouterr())
    assert not (tmp_path / "search").exists()
