import dataclasses
import inspect
import pickle
import sys

import pytest
import torch
from torch import nn

import optim_hparams
from optim_hparams import ConfigError, OptimizerHparams, Recipe, register_optimizer, registry
from optim_hparams.hparams import auto
from optim_hparams.hparams.registration import OptimizerRegistry
from tests.helpers import FUSED, mlp, random_params

ADAM = {"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0, "amsgrad": False}
SGD = {"lr": 1e-3, "momentum": 0, "weight_decay": 0, "dampening": 0, "nesterov": False}
RMSPROP = {"lr": 1e-2, "alpha": 0.99, "eps": 1e-8, "momentum": 0, "weight_decay": 0, "centered": False}
LION = {"lr": 1e-4, "betas": [0.9, 0.99], "weight_decay": 0}
CONTRACT = {
    "adam": ADAM,
    "adamw": ADAM | {"weight_decay": 1e-2},
    "decoupled_adamw": ADAM | {"betas": [0.9, 0.95], "weight_decay": 1e-5},
    "radam": {"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0, "decoupled_weight_decay": True},
    "sgd": SGD,
    "decoupled_sgdw": SGD,
    "rmsprop": RMSPROP,
    "rmsprop_tf": RMSPROP | {"alpha": 0.9, "eps": 1e-10, "decoupled_decay": False, "lr_in_momentum": True},
    "lion": LION,
    "decoupled_lionw": LION,
    "muon": {"lr": 1e-3, "weight_decay": 0.1, "momentum": 0.95, "nesterov": True,
             "ns_coefficients": [3.4445, -4.775, 2.0315], "eps": 1e-7, "ns_steps": 5, "adjust_lr_fn": None,
             "ns_dtype": "auto", "iteration": "newton_schulz", "row_beta": None, "matrices": None, "split": None},
    "lamb": {"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-6, "weight_decay": 0, "clamp_value": 10, "adam": False,
             "debias": False, "always_adapt": True, "trust_clip": False},
    "lars": {"lr": 1e-2, "momentum": 0, "dampening": 0, "weight_decay": 0, "nesterov": False,
             "trust_coefficient": 0.01, "eps": 1e-8},
    "adafactor": {"lr": 1e-2, "beta2_decay": -0.8, "eps": None, "d": 1, "weight_decay": 0, "maximize": False},
    "adafactor_hf": {"lr": 1e-3, "eps": [1e-30, 1e-3], "clip_threshold": 1, "decay_rate": -0.8, "beta1": None,
                     "weight_decay": 0, "scale_parameter": False},
    "ademamix": {"lr": 1e-3, "betas": [0.9, 0.999, 0.9999], "alpha": 5, "t_alpha": None, "t_beta3": None, "eps": 1e-8,
                 "weight_decay": 0.01},
    "prodigy": {"lr": 1, "betas": [0.9, 0.999], "beta3": None, "eps": 1e-8, "weight_decay": 0, "decouple": True,
                "use_bias_correction": False, "safeguard_warmup": False, "d0": 1e-6, "d_coef": 1,
                "growth_rate": float("inf"), "fsdp_in_use": False, "slice_p": 1},
    "adamw_schedule_free": {"lr": 0.0025, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0, "warmup_steps": 0,
                            "r": 0, "weight_lr_power": 2},
}  # fmt: skip
ADD_ONS = {"cautious": False, "cautious_decay": False, "ema_decay": None, "ema_warmup": False}


@pytest.mark.parametrize("key", FUSED)
def test_fields_order_defaults_and_help(key):
    hparams = registry[key](**{"lr": 1e-3} if key == "decoupled_sgdw" else {})
    assert list(dataclasses.asdict(hparams).items()) == list((CONTRACT[key] | ADD_ONS).items())
    assert all(field.metadata["doc"].endswith(".") for field in dataclasses.fields(hparams))
    assert getattr(optim_hparams, type(hparams).__name__) is registry[key]


def test_look_up_forgives_spelling_and_suggests():
    assert (
        registry["Decoupled-AdamW"] is registry["decoupledadamw"] is optim_hparams.optimizer_registry["decoupled_adamw"]
    )
    with pytest.raises(KeyError, match="did you mean 'adamw'"):
        registry["adamww"]
    with pytest.raises(KeyError, match="create_graph"):
        registry["adahessian"]


def test_an_unknown_name_is_answered_with_the_nearest_few():
    with pytest.raises(ConfigError) as caught:
        Recipe("adamw_8bit")
    listed = caught.value.problem.rpartition(": ")[2].split(", ")
    assert (listed[0], len(listed)) == ("adamw", 5)
    assert set(listed) < set(registry)


@pytest.mark.parametrize("betas", [[0.9, 0.95], (0.9, 0.95), "0.9,0.95", "(0.9, 0.95)", "[0.9, 0.95]"])
def test_betas_in_any_form(betas):
    assert registry["adamw"](betas=betas).betas == [0.9, 0.95]


@pytest.mark.parametrize(
    ("key", "values"),
    [("adamw", {"betas": [0.9]}), ("adamw", {"betas": [0.1] * 3}), ("adamw", {"lr": True}), ("adamw", {"eps": -1}),
     ("sgd", {"nesterov": True}), ("rmsprop", {"alpha": 2}), ("lamb", {"betas": [0.9, 2]}), ("lars", {"lr": -1})],
)  # fmt: skip
def test_values_are_checked_on_construction(key, values):
    with pytest.raises(ConfigError) as caught:
        registry[key](**values)
    assert caught.value.path == tuple(values)


@pytest.mark.parametrize("key", ["adamw", "yogi"])
def test_initialize_object_takes_tensors_names_or_groups_and_changes_no_dict(key):
    model = mlp()
    group = {"params": model.named_parameters(), "lr": 0.5}
    for params in (model.parameters(), model.named_parameters(), [group]):
        optimizer = registry[key]().initialize_object(params)
        assert (type(optimizer), len(optimizer.param_groups[0]["params"])) == (registry[key].optimizer_cls, 8)
    assert list(group) == ["params", "lr"]
    with pytest.raises(ConfigError, match="lr"):
        registry[key]().initialize_object([{"params": random_params(), "lr": float("nan")}])
    with pytest.warns(UserWarning, match="weight_decay=0.3 has no effect"):
        registry[key](weight_decay=0.3).initialize_object([{"params": random_params(), "weight_decay": 0.1}])


@pytest.mark.parametrize("key", list(registry))
def test_every_listed_optimizer_trains_a_small_model(key):
    inputs = torch.randint(8, (64,))
    targets = torch.randn(8, 3)[inputs]
    table = nn.Embedding(8, 3, sparse=key == "sparse_adam")
    model = table if key == "sparse_adam" else nn.Sequential(table, nn.Linear(3, 3, bias=key != "muon"))
    own = {"adadelta": {"lr": 1}, "lars": {"lr": 1}, "lbfgs": {"lr": 0.1}, "shampoo": {"lr": 0.2, "epsilon": 0.1}}
    recipe = Recipe.load({"optimizer": {key: own.get(key, {} if key == "prodigy" else {"lr": 0.02})}})
    optimizer, scheduler = recipe.build(model)

    def closure():
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        return loss

    losses = []
    for _ in range(150):
        losses.append(closure().item())
        optimizer.step(*[closure] * (key == "lbfgs")), scheduler.step()
    assert losses[-1] < 0.7 * losses[0]
    assert pickle.loads(pickle.dumps(recipe)) == Recipe.load(recipe.to_dict()) == recipe


@pytest.mark.parametrize("key", [key for key in registry if key not in FUSED])
def test_a_generated_dataclass_builds_the_class_with_its_own_defaults(key):
    cls, params = registry[key].optimizer_cls, [torch.zeros(2, 2, requires_grad=True)]
    assert registry[key]().initialize_object(params).defaults == cls(params).defaults


class Descent(torch.optim.Optimizer):
    """Plain descent.

    Args:
        params: What to train.
        lr (float): The step size,
            on two lines.
        scales: Multiplied together.
    """

    def __init__(self, params, lr: float = 0.1, scales=(1.0, 1.0), mode: str | None = None, callback=print):
        super().__init__(params, {"lr": lr, "scales": scales, "mode": mode})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in group["params"]:
                weight -= group["lr"] * group["scales"][0] * group["scales"][1] * weight.grad


def test_a_registered_class_gets_flags_groups_schedules_and_clipping(scratch_registry):
    hparams_class = register_optimizer("descent", Descent)
    assert list(inspect.signature(hparams_class).parameters) == ["lr", "scales", "mode"]
    assert dataclasses.fields(hparams_class)[0].metadata["doc"] == "The step size, on two lines."
    sections = {
        "clip": 1,
        "scheduler": {"constant": {"alpha": 0.5}},
        "param_groups": {"rules": {"r": {"ndim": 1, "lr_mult": 3}}},
    }
    recipe = Recipe.load({"optimizer": "descent", **sections}, ["--lr", "1", "--scales", "2", "5"])
    model = nn.PReLU(init=0)
    optimizer, _ = recipe.build(model, 10)
    model.weight.grad = torch.tensor([100.0])
    optimizer.step()
    assert model.weight.item() == pytest.approx(-15)


def test_a_hand_written_dataclass_registers_and_a_clash_is_an_error(scratch_registry):
    @dataclasses.dataclass
    class DescentHparams(OptimizerHparams):
        optimizer_cls = Descent
        lr: float = auto(Descent, "lr")

    register_optimizer("descent", DescentHparams)
    assert Recipe.load({"optimizer": "descent"}).optimizer == DescentHparams(lr=0.1)
    for name in ("Descent", "n-adam"):
        with pytest.raises(ValueError, match="already taken"):
            register_optimizer(name, Descent)
    with pytest.raises(TypeError, match="subclass"):
        register_optimizer("other", dict)


def test_plugins_load_lazily_and_a_broken_one_spoils_nothing(write, tmp_path, monkeypatch):
    write("from torch.optim import Adagrad", "good_plugin.py")
    write("raise RuntimeError('no licence')", "bad_plugin.py")
    write("Name: plugs\nVersion: 1\n", "plugs-1.dist-info/METADATA")
    points = "[optim_hparams.optimizers]\ngood = good_plugin:Adagrad\nbad = bad_plugin:X\nAdamW = good_plugin:Adagrad"
    write(points, "plugs-1.dist-info/entry_points.txt")
    monkeypatch.syspath_prepend(tmp_path)
    fresh = OptimizerRegistry()
    with pytest.warns(UserWarning, match="'adamw' is already taken"):
        assert fresh["adamw"] is optim_hparams.AdamWHparams
    assert "good_plugin" not in sys.modules
    assert fresh["good"].optimizer_cls is torch.optim.Adagrad
    with pytest.raises(KeyError, match="no licence"):
        fresh["bad"]
    with pytest.warns(UserWarning, match="no licence"):
        assert set(dict(fresh)) == {*registry, "good"}
