"""The ways in which trainers save and load, and the runs that they are tried on."""

import inspect
import itertools

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import yaml
from torch.distributed.checkpoint import state_dict
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.tensor import DTensor, distribute_tensor

from optim_hparams import Recipe, load_checkpoint, save_checkpoint
from tests.helpers import assert_identical, convnet, mlp, noise


class Run:
    """Its gradients depend only on the step's number. The seventh is a spike."""

    def __init__(self, recipe, width=64, shard=None, spikes=False, model=mlp):
        self.model, self.spikes = model(width), spikes
        if shard is not None:
            shard(self.model)
        self.optimizer, self.scheduler = Recipe.load(recipe).build(self.model, batch_size=4)
        self.parts = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def train(self, steps, without=()):
        """Parameters whose names begin with `without` get no gradient."""
        for step in steps:
            for index, (name, weight) in enumerate(self.model.named_parameters()):
                if name.startswith(without):
                    continue
                grad = noise(weight.shape, 100 * step + index, weight.dtype) * (100 if self.spikes and step == 6 else 1)
                is_sharded = isinstance(weight, DTensor)
                weight.grad = distribute_tensor(grad, weight.device_mesh, weight.placements) if is_sharded else grad
            self.optimizer.step(), self.scheduler.step()
            if self.scheduler.needs_metric:
                self.scheduler.observe(1.0)
        self.optimizer.zero_grad()
        return self

    def with_state(self):
        """As torch's helpers do, since a loader can fill only the state that is there."""
        get_state_dict(self.model, self.optimizer)
        return self

    def dicts(self):
        return dicts_of(self.parts)

    def load(self, dicts):
        for name, part in self.parts.items():
            part.load_state_dict(dicts[name])

    def weights(self):
        return {
            name: own.full_tensor() if isinstance(own, DTensor) else own
            for name, own in self.model.state_dict().items()
        }


def released_run(case, shard=None, **changes):
    """A new run like the one that a release saved as a fixture."""
    make, dtype = (
        {"mlp": mlp, "convnet": convnet}[case.get("model", "mlp")],
        getattr(torch, case.get("dtype", "float32")),
    )
    recipe = {**yaml.safe_load(case.get("saved_recipe", case["recipe"])), **changes}
    return Run(recipe, case["width"], shard, model=lambda width: make(width).to(dtype))


def own_file(folder):
    folder.mkdir(exist_ok=True)
    return folder / f"{dist.get_rank() if dist.is_initialized() else 0}.pt"


def load_dicts(run, folder, **options):
    dcp.load(dicts := run.with_state().dicts(), checkpoint_id=folder, **options)
    run.load(dicts)


def through_helpers(flatten):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)

    def gathered(run):
        weights, moments = get_state_dict(run.model, run.optimizer, options=options)
        return {"model": weights, "optimizer": moments, "scheduler": run.scheduler}

    def load(run, folder, **more):
        dcp.load(state := gathered(run), checkpoint_id=folder, **more)
        dicts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(run.model, run.optimizer, **dicts, options=options)

    return lambda run, folder: dcp.save(gathered(run), checkpoint_id=folder), load


class ByLiveKeys:
    """A wrapper like torchtitan 0.4's. It flattens the optimizer's own state_dict, and looks up the live keys."""

    def __init__(self, run):
        self.optimizer, self.parts = run.optimizer, {**run.parts, "optimizer": self}

    def state_dict(self):
        saved, flat = self.optimizer.state_dict(), {}
        for group in saved["param_groups"]:
            for key, name in zip(group["params"], group["param_names"]):
                flat |= {f"state.{name}.{own}": value for own, value in saved["state"][key].items()}
                flat |= {f"param_groups.{name}.{own}": group[own] for own in group.keys() - {"params", "param_names"}}
        return flat

    def load_state_dict(self, flat):
        numbers, rebuilt = itertools.count(), {"state": {}, "param_groups": []}
        for group in self.optimizer.param_groups:
            keys, first = group.keys() - {"params", "param_names"}, group["param_names"][0]
            rebuilt["param_groups"].append({key: flat[f"param_groups.{first}.{key}"] for key in keys})
            rebuilt["param_groups"][-1]["params"] = own = [next(numbers) for _ in group["params"]]
            for number, name, weight in zip(own, group["param_names"], group["params"]):
                found = {key: flat.get(f"state.{name}.{key}") for key in self.optimizer.state[weight]}
                rebuilt["state"][number] = {key: value for key, value in found.items() if value is not None}
        self.optimizer.load_state_dict(rebuilt)


class ByHelpers:
    """A wrapper like torchtitan 0.2's."""

    options = StateDictOptions(flatten_optimizer_state_dict=True)

    def __init__(self, run):
        self.run, self.parts = run, {**run.parts, "optimizer": self}

    def state_dict(self):
        return get_optimizer_state_dict(self.run.model, self.run.optimizer, options=self.options)

    def load_state_dict(self, flat):
        set_optimizer_state_dict(self.run.model, self.run.optimizer, flat, options=self.options)


def crossed(wrapper, saved_as, loaded_as):
    def save(run, folder):
        parts = wrapper(run).parts
        dcp.save(parts if saved_as == "object" else dicts_of(parts), checkpoint_id=folder)

    def load(run, folder):
        parts = wrapper(run.with_state()).parts
        dcp.load(filled := parts if loaded_as == "object" else dicts_of(parts), checkpoint_id=folder)
        for name, part in parts.items() if loaded_as == "dict" else ():
            part.load_state_dict(filled[name])

    return save, load


def dicts_of(parts):
    return {name: part.state_dict() for name, part in parts.items()}


def load_by_live_keys(run, folder, **options):
    """As torchtitan 0.4, it takes an empty step and zeroes Adam's state first."""
    optimizer = run.with_state().optimizer
    for state in optimizer.state.values() if isinstance(optimizer, torch.optim.AdamW) else ():
        for key in ("step", "exp_avg", "exp_avg_sq"):
            state[key].zero_()
    dcp.load(ByLiveKeys(run).parts, checkpoint_id=folder, **options)


SAVERS = {
    "objects": lambda run, folder: dcp.save(run.parts, checkpoint_id=folder),
    "dicts": lambda run, folder: dcp.save(run.dicts(), checkpoint_id=folder),
}
LOADERS = {
    "objects": lambda run, folder, **options: dcp.load(run.with_state().parts, checkpoint_id=folder, **options),
    "dicts": load_dicts,
}
WAYS = {
    "torch.save": (
        lambda run, folder: torch.save(run.dicts(), own_file(folder)),
        lambda run, folder: run.load(torch.load(own_file(folder), weights_only=True)),
    ),
    **{f"{saved} as {loaded}": (SAVERS[saved], LOADERS[loaded]) for saved in SAVERS for loaded in LOADERS},
    "helpers": through_helpers(flatten=False),
    "flattened": through_helpers(flatten=True),
    "live keys": (lambda run, folder: dcp.save(ByLiveKeys(run).parts, checkpoint_id=folder), load_by_live_keys),
    **{
        f"{wrapper.__name__}: {saved} as {loaded}": crossed(wrapper, saved, loaded)
        for wrapper in (ByLiveKeys, ByHelpers)
        for saved, loaded in (("object", "dict"), ("dict", "object"))
    },
    "ours": (
        lambda run, folder: save_checkpoint(folder, *run.parts.values()),
        lambda run, folder: load_checkpoint(folder, *run.parts.values()),
    ),
}

_MEMBERS = {"hidden": {"match": "2.weight", "optimizer": "muon"}, "last": {"match": "4.*", "optimizer": "adamax"}}
KINDS = {
    "plain": {"optimizer": {"adamw": {}}, "param_groups": {"no_decay": ["bias"]}},
    "8-bit": {"optimizer": {"adamw": {}}, "kernel": {"state_dtype": "8bit"}},
    "combined": {"optimizer": {"adamw": {}}, "param_groups": {"rules": _MEMBERS}},
    "unfused": {"optimizer": {"adamax": {}}, "param_groups": {"no_decay": ["bias"]}},
}
EXTRAS = ("nothing", "add-ons", "plateau")
# Each pair of a way, a kind and an extra occurs.
PAIRWISE = [(way, kind, EXTRAS[(w + k) % len(EXTRAS)]) for w, way in enumerate(WAYS) for k, kind in enumerate(KINDS)]


def torch_can_load(way, kind):
    """Older helpers look up each key of the live state in a flattened checkpoint, which has the codes or the floats."""
    is_flattened = way == "flattened" or way.startswith(ByHelpers.__name__)
    return not (is_flattened and kind == "8-bit") or "_reconstruct_nested_dict" in inspect.getsource(state_dict)


def recipe_for(kind, extra):
    recipe = {**KINDS[kind], "scheduler": {"cosine_decay": {"t_warmup": 2}}, "max_duration": 9}
    if extra == "add-ons":
        recipe["clip"] = {"threshold": 10, "spike_sigma": 6, "spike_window": 8}
        if kind != "unfused":
            recipe["optimizer"] = {"adamw": {"cautious": True, "ema_decay": 0.9}}
    if extra == "plateau":
        recipe["scheduler"] = [
            {"plateau": {"patience": 1}},
            {"piecewise": {"field": "beta1", "at": [0, 9], "values": [0.5, 0.9]}},
        ]
    return recipe


def assert_resumes(way, kind, extra, folder, shard=None):
    save, load = WAYS[way]
    whole, resumed = (Run(recipe_for(kind, extra), shard=shard, spikes=True) for _ in range(2))
    names = [group["name"] for group in resumed.optimizer.param_groups]
    save(whole.train(range(5)), folder)
    load(resumed, folder)
    assert_identical(*(run.train(range(5, 9)).weights() for run in (resumed, whole)))
    assert [group["name"] for group in resumed.optimizer.param_groups] == names
    assert getattr(resumed.optimizer, "skipped_steps", 0) == (extra == "add-ons")
    if extra == "add-ons" and kind in ("plain", "8-bit"):
        with resumed.optimizer.averaged(resumed.model), whole.optimizer.averaged(whole.model):
            assert_identical(resumed.weights(), whole.weights())
