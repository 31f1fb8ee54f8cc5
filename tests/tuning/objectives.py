"""Objectives whose best settings are known. They are in a module, so that other processes can import them."""

import math
import os
import time
from pathlib import Path

import torch

BEST_LRS = {"adamw": 2e-3, "lion": 0.1, "sgd": 1e-4}


def name_of(recipe):
    return next(iter(recipe.to_dict()["optimizer"]))


def bowl(recipe, seed):
    """AdamW's is the deepest. Lion's and SGD's lie far outside their usual ranges."""
    name = name_of(recipe)
    return math.log10(recipe.optimizer.lr / BEST_LRS[name]) ** 2 + 1 + (name != "adamw") + seed / 1000


def logged_bowl(recipe, seed):
    """It notes each call in the file that `CALLS` names, and a worker that has `HANGS_AT` never ends that call."""
    calls = Path(os.environ["CALLS"])
    with calls.open("a") as stream:
        stream.write(f"{os.getpid()} {torch.get_num_threads()}\n")
    is_stuck = str(calls.read_text().count(f"{os.getpid()} ")) == os.environ.get("HANGS_AT")
    time.sleep(600 if is_stuck else 0.1)
    return bowl(recipe, seed)


def broken(recipe, seed):
    return bowl(recipe, seed) if recipe.optimizer.lr < 1e-3 else {}["the user's own mistake"]
