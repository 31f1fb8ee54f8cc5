import copy
import pickle

import pytest
import torch
import torch_optimizer

from optim_hparams import Clip, Recipe, optim, registry
from tests.helpers import (
    FIXTURES,
    assert_identical,
    make,
    mlp,
    random_params,
    snapshot,
    through_disk,
    train,
)
from tests.optim.test_resuming import full_recipe


def test_a_checkpoint_moves_between_back_ends_and_does_not_choose_one(kernel):
    ours, theirs = random_params(), random_params()
    source = make("adamw", theirs, backend="torch")
    train(source, theirs, 3)
    ours = copy.deepcopy(theirs)
    target = make("adamw", ours, backend=kernel)
    target.load_state_dict(through_disk(source.state_dict()))
    torch.testing.assert_close(train(target, ours, range(3, 6)), train(source, theirs, range(3, 6)))
    assert target.backends == {kernel: 3}


@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Adam", {"amsgrad": True}),
        ("AdamW", {}),
        ("RAdam", {"decoupled_weight_decay": False}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5}),
        ("SGD", {}),
        ("RMSprop", {"momentum": 0.9, "centered": True}),
    ],
)
def test_checkpoints_pass_both_ways_with_torch(name, arguments, ours_first):
    first, second = (optim, torch.optim) if ours_first else (torch.optim, optim)
    params = random_params(dtype=torch.float64)
    source = getattr(first, name)(params, lr=0.01, weight_decay=0.1, **arguments)
    train(source, params, 6)
    copies = copy.deepcopy(params)
    target = getattr(second, name)(copies, lr=0.01, weight_decay=0.1)
    target.load_state_dict(through_disk(source.state_dict()))
    torch.testing.assert_close(
        train(target, copies, range(6, 9)), train(source, params, range(6, 9)), rtol=0, atol=1e-12
    )


def test_a_torch_optimizer_radam_checkpoint_continues():
    params = random_params(dtype=torch.float64)
    source = torch_optimizer.RAdam(params, lr=0.01, weight_decay=0.1)
    train(source, params, 7)
    copies = copy.deepcopy(params)
    target = optim.RAdam(copies, lr=0.01, weight_decay=0.1)
    target.load_state_dict(source.state_dict())
    # That class computes in fp32.
    torch.testing.assert_close(
        train(target, copies, range(7, 9)), train(source, params, range(7, 9)), rtol=0, atol=1e-6
    )


def as_saved_by_others(optimizer, keys, **extra):
    """Only the given group keys, and integer steps."""
    saved = copy.deepcopy(optimizer.state_dict())
    saved["param_groups"] = [{key: group[key] for key in ("params", *keys)} | extra for group in saved["param_groups"]]
    for state in saved["state"].values():
        state["step"] = int(state["step"])
    return saved


ADAM_KEYS = ("lr", "betas", "eps", "weight_decay", "amsgrad")
TF_KEYS = ("lr", "momentum", "alpha", "eps", "centered", "weight_decay", "decoupled_decay", "lr_in_momentum")


@pytest.mark.parametrize(
    ("key", "keys", "extra"),
    [
        ("decoupled_adamw", ADAM_KEYS, {"initial_lr": 0.01, "decoupled_weight_decay": True}),
        ("decoupled_sgdw", ("lr", "momentum", "dampening", "weight_decay", "nesterov"), {"initial_lr": 0.01}),
        ("rmsprop_tf", TF_KEYS, {"initial_lr": 0.01, "caution": False, "corrected_weight_decay": False}),
    ],
)
def test_composer_and_timm_checkpoints_continue_mid_schedule(key, keys, extra):
    params = random_params()
    source = make(key, params)
    source.param_groups[0]["lr"] = 0.004
    train(source, params, 3)
    copies = copy.deepcopy(params)
    target = make(key, copies)
    target.load_state_dict(as_saved_by_others(source, keys, **extra))
    assert_identical(train(target, copies, range(3, 6)), train(source, params, range(3, 6)))


def trained(names="abc", cls=optim.AdamW, shapes=((3,),) * 3, **arguments):
    params = dict(zip(names, random_params(shapes)))
    optimizer = cls(params.items(), **arguments)
    train(optimizer, params.values(), 2)
    return optimizer, params


@pytest.mark.parametrize(
    "groups",
    [["c b a"], ["b", "c a"], ["module.b module.a module.c"], ["_orig_mod.c b a"], ["model.c model.b", "model.a"]],
)
def test_state_follows_names(groups):
    source, params = trained()
    named = [[(name, torch.zeros(3)) for name in group.split()] for group in groups]
    target = optim.AdamW([{"params": group} for group in named])
    target.load_state_dict(source.state_dict())
    for name, tensor in (pair for group in named for pair in group):
        assert_identical(target.state[tensor], source.state[params[name[-1]]])


def test_an_unfrozen_parameter_starts_fresh_and_both_leftovers_are_reported():
    source, params = trained()
    target, own = trained("abd")
    with pytest.warns(UserWarning) as caught:
        target.load_state_dict(source.state_dict())
    assert ["'d'" in str(caught[0].message), "'c'" in str(caught[1].message)] == [True, True]
    assert own["d"] not in target.state
    assert_identical(target.state[own["a"]], source.state[params["a"]])


def test_string_keys_beat_stale_param_names():
    source, params = trained()
    saved = source.state_dict()
    saved["state"] = {name: saved["state"][index] for index, name in enumerate("abc")}
    saved["param_groups"][0].update(params=list("abc"), param_names=list("cba"))
    target, own = trained("bca")
    target.load_state_dict(saved)
    assert_identical(target.state[own["a"]], source.state[params["a"]])


def test_whose_hyperparameters_win():
    source, params = trained(lr=0.5, weight_decay=0.3)
    for hparams, expected in (("checkpoint", (0.5, 0.3)), ("config", (0.1, 0.2))):
        target, own = trained(lr=0.1, weight_decay=0.2, betas=(0.1, 0.2))
        target.load_state_dict(source.state_dict(), hparams=hparams)
        assert (target.param_groups[0]["lr"], target.param_groups[0]["weight_decay"]) == expected
        assert_identical(target.state[own["a"]], source.state[params["a"]])
    with pytest.warns(UserWarning, match="base lr 0.5 replaces the configured 0.1|weight_decay 0.3"):
        target.load_state_dict(source.state_dict())
    assert target.param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_new_lr_and_schedule_take_over_at_the_saved_step(order):
    model = mlp()
    old = Recipe({"sgd": {"lr": 1}}, scheduler="cosine_decay").build(model, 10)
    train(old[0], model.parameters(), 4, old[1])
    optimizer, scheduler = Recipe({"sgd": {"lr": 0.1}}, scheduler="linear_decay").build(model, 10)
    loads = [
        lambda: optimizer.load_state_dict(old[0].state_dict(), "config"),
        lambda: scheduler.load_state_dict(old[1].state_dict()),
    ]
    with pytest.warns(UserWarning, match="lr"):
        for index in order:
            loads[index]()
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.06)


def edited(optimizer, change):
    saved = copy.deepcopy(optimizer.state_dict())
    change(saved)
    return saved


@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        (lambda: trained(cls=optim.DecoupledAdamW, shapes=((3,), (3,), (4,)))[0].state_dict(), r"'c'.*\(3,\).*\(4,\)"),
        (lambda: trained(cls=optim.RAdam)[0].state_dict(), "state of 'radam'"),
        (lambda: trained(cls=optim.AdamW)[0].state_dict(), "decay scaled by lr"),
        (lambda: trained(cls=torch.optim.AdamW)[0].state_dict(), "does not say its decay style"),
        (lambda: trained(cls=torch.optim.SGD)[0].state_dict(), "not from DecoupledAdamW"),
        (lambda: trained(cls=torch.optim.RAdam)[0].state_dict(), "lack amsgrad"),
        (lambda: trained("xyz", optim.DecoupledAdamW)[0].state_dict(), "no parameter's name"),
        (lambda: optim.DecoupledAdamW(random_params()[:2]).state_dict(), r"\[2\] parameters"),
        (lambda: {"weight": torch.zeros(1)}, "`state` and `param_groups`"),
        (lambda: edited(trained()[0], lambda saved: saved["param_groups"][0].update(format_version=4)), "version 4"),
        (lambda: edited(trained()[0], lambda saved: saved["param_groups"][0].update(lr=-1)), "lr"),
        (
            lambda: edited(trained(cls=optim.DecoupledAdamW)[0], lambda saved: saved["state"][2].pop("exp_avg")),
            "lacks exp_avg",
        ),
    ],
)
def test_a_wrong_checkpoint_is_refused_and_nothing_changes(checkpoint, message):
    optimizer, _ = trained(cls=optim.DecoupledAdamW, lr=0.123)
    before, groups = snapshot(optimizer), optimizer.state_dict()["param_groups"]
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(checkpoint())
    assert_identical(snapshot(optimizer), before)
    assert optimizer.state_dict()["param_groups"] == groups


def test_another_decay_style_loads_under_the_configured_settings():
    source, params = trained(cls=torch.optim.AdamW)
    target, own = trained(cls=optim.DecoupledAdamW)
    target.load_state_dict(source.state_dict(), hparams="config")
    assert target.param_groups[0]["weight_decay"] == 1e-5
    assert_identical(target.state[own["b"]], source.state[params["b"]])


def test_fp32_state_of_a_bf16_parameter_survives_and_is_not_shared():
    params = random_params(dtype=torch.bfloat16)
    source, target = optim.AdamW(params), optim.AdamW(copy.deepcopy(params))
    train(source, params, 3)
    target.load_state_dict(source.state_dict())
    before = snapshot(target)
    assert_identical(before[1], source.state_dict()["state"])
    train(source, params, 1)
    assert_identical(snapshot(target), before)


def test_the_skip_count_is_saved():
    source, params = trained(clip=1.0)
    params["a"].grad[0] = float("nan")
    with pytest.warns(match="skipped"):
        source.step()
    target, _ = trained()
    target.load_state_dict(through_disk(source.state_dict()))
    assert target.skipped_steps == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
@pytest.mark.parametrize("key", ["decoupled_adamw", "yogi"])
def test_deepcopy_and_pickle_keep_every_option(key, duplicate):
    kernel = {} if key == "yogi" else {"rounding": "kahan", "state_dtype": "bf16", "backend": "torch"}
    recipe = full_recipe(key, nonfinite="raise", **kernel)
    recipe.clip.exclude = ["0.*"]
    model = mlp().to(torch.float32 if key == "yogi" else torch.bfloat16)
    optimizer, scheduler = recipe.build(model)
    train(optimizer, model.parameters(), 3, scheduler)
    twin_model, twin, twin_scheduler = duplicate((model, optimizer, scheduler))
    train(optimizer, model.parameters(), range(3, 6), scheduler)
    train(twin, twin_model.parameters(), range(3, 6), twin_scheduler)
    assert_identical(snapshot(twin), snapshot(optimizer))
    assert (twin.nonfinite, twin.backends, type(twin.clip)) == ("raise", optimizer.backends, Clip)


def test_omegaconf_containers_do_not_reach_the_checkpoint():
    config = pytest.importorskip("omegaconf").OmegaConf.create({"betas": [0.8, 0.9], "tags": {"a": [1]}})
    groups = [{"params": random_params(), "betas": config.betas, "tags": config.tags}]
    optimizers = [
        optim.AdamW(groups, betas=config.betas),
        registry["adamw"](betas=config.betas).initialize_object(groups),
        registry["yogi"](betas=config.betas).initialize_object(groups),
        Recipe.load({"optimizer": {"adamw": {"betas": config.betas}}}).build(mlp())[0],
    ]
    for optimizer in optimizers:
        assert list(through_disk(optimizer.state_dict())["param_groups"][0]["betas"]) == [0.8, 0.9]


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("format_*/*.yaml")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_what_a_release_saved_still_opens_and_continues(path):
    """Each checkpoint is from step 4, and holds the weights that its own release reached at step 8."""
    saved = torch.load(path.with_suffix(".pt"), weights_only=True)
    model = mlp(len(saved["model"]["0.weight"])).to(saved["model"]["0.weight"].dtype)
    optimizer, scheduler = Recipe.load(path).build(model)
    for part, key in ((model, "model"), (optimizer, "optimizer"), (scheduler, "scheduler")):
        part.load_state_dict(saved[key])
    for state in (own for own in saved["optimizer"]["state"].values() if "weight_average" in own):
        state["weight_average"] = state["weight_average"].float()  # it had 16 bits beside 8-bit state
    assert_identical(optimizer.state_dict()["state"], saved["optimizer"]["state"])
    for grads in saved["grads"]:
        for weight, grad in zip(model.parameters(), grads):
            weight.grad = grad
        optimizer.step(), scheduler.step()
    torch.testing.assert_close(model.state_dict(), saved["final"])


def test_the_seed_of_the_rounding_is_restored_whoevers_hyperparameters_win():
    whole, resumed = (random_params([(500,)], torch.bfloat16) for _ in range(2))
    first, second = optim.SGD([{"params": whole, "rounding_seed": 7}]), optim.SGD(resumed)
    train(first, whole, 2)
    resumed[0].data.copy_(whole[0])
    second.load_state_dict(first.state_dict(), hparams="config")
    assert_identical(train(second, resumed, range(2, 4)), train(first, whole, range(2, 4)))
