import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from optim_hparams import ConfigError, Recipe
from tests.helpers import mlp


def plan(model, optimizer="adamw", **groups):
    return Recipe({optimizer: {"lr": 1.0, "weight_decay": 1e-4}}, groups).plan(model)


def exempt(model, **groups):
    return {name for name, planned in plan(model, **groups).items() if planned.weight_decay == 0}


def rates(planned):
    return {name: one.lr for name, one in planned.items()}


class Rescale(nn.Module):
    """An RMSNorm that neither its name nor an attribute gives away."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return self.gain * x * x.square().mean(-1, keepdim=True).add(1e-6).rsqrt()


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 2, bias=False)  # registered first, as some models do
        self.cls_token = nn.Parameter(torch.zeros(1, 1, 4))
        self.stem = nn.Linear(4, 4, bias=False)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), Rescale()) for _ in range(3))
        self.final = Rescale()

    def no_weight_decay(self):
        return {"cls_token"}


@pytest.mark.parametrize("order", [("embed", "head"), ("head", "embed")])
def test_a_tied_weight_appears_once_and_is_reached_by_either_name(order):
    modules = {"embed": nn.Embedding(5, 4), "head": nn.Linear(4, 5, bias=False)}
    modules["head"].weight = modules["embed"].weight
    model = nn.ModuleDict({name: modules[name] for name in order})
    planned = plan(model, no_decay="embedding", rules={"r": {"match": f"{order[1]}.*", "lr_mult": 3}})
    assert [len(group["params"]) for group in planned.param_groups()] == [1]
    assert planned["head.weight"] is planned["embed.weight"]
    assert (planned["head.weight"].lr, planned["head.weight"].weight_decay) == (3, 0)


def test_norms_are_known_by_what_they_are():
    norms = [nn.RMSNorm(4), Rescale(), nn.InstanceNorm1d(4, affine=True), nn.LayerNorm((4, 4)), nn.GroupNorm(2, 4)]
    model = nn.ModuleDict({"a": nn.Sequential(*norms), "norm_proj": nn.Linear(4, 4), "slope": nn.PReLU(4)})
    assert exempt(model, no_decay="norm") == {name for name, _ in model.named_parameters() if name.startswith("a.")}


def test_biases_and_vectors():
    model = nn.ModuleDict({"attention": nn.MultiheadAttention(4, 1), "rnn": nn.RNNCell(4, 4), "slope": nn.PReLU()})
    biases = {"attention.in_proj_bias", "attention.out_proj.bias", "rnn.bias_ih", "rnn.bias_hh"}
    assert exempt(model, no_decay="bias") == biases
    assert exempt(model, no_decay="1d") == biases | {"slope.weight"}
    assert exempt(model) == set()


def test_a_mark_exempts_and_a_rule_does_once_a_copy_has_lost_it():
    model = mlp()
    model[0].weight._no_weight_decay = True
    assert exempt(model, no_decay="marked") == {"0.weight"}
    assert exempt(copy.deepcopy(model), rules={"r": {"match": "0.weight", "weight_decay": 0}}) == {"0.weight"}


def wrap_blocks(wrapper):
    def wrap(model):
        model.blocks = nn.ModuleList(map(wrapper, model.blocks))
        return model

    return wrap


@pytest.mark.parametrize(
    "wrap",
    [
        nn.DataParallel,
        torch.compile,
        wrap_blocks(torch.compile),
        wrap_blocks(checkpoint_wrapper),
        lambda m: m.to("meta"),
    ],
)
def test_wrappers_do_not_change_the_plan(wrap):
    groups = {"no_decay": "all", "layer_decay": 0.5, "rules": {"r": {"match": "blocks.1.0.*", "wd_mult": 2}}}
    assert str(plan(wrap(Tower()), **groups)) == str(plan(Tower(), **groups))
    assert "cls_token" in exempt(wrap(Tower()), no_decay="marked")


def test_a_child_that_is_merely_called_module_keeps_its_name():
    assert list(plan(nn.ModuleDict({"module": nn.PReLU()}))) == ["module.weight"]


@pytest.mark.parametrize("layers", [[], "blocks", ["block*"]])
def test_layer_decay(layers):
    planned = rates(plan(Tower(), layer_decay={"rate": 0.5, "layers": layers}))
    assert [planned[f"blocks.{index}.0.weight"] for index in range(3)] == [0.125, 0.25, 0.5]
    assert [planned[name] for name in ("cls_token", "stem.weight", "final.gain", "head.weight")] == [0.0625] * 2 + [
        1
    ] * 2


def test_several_block_lists_are_ambiguous_until_they_are_named():
    stages = {name: nn.Sequential(mlp(), mlp()) for name in ("layer1", "layer2")}
    model = nn.ModuleDict(
        {
            "conv": nn.PReLU(),
            "layer1": stages["layer1"],
            "down": nn.PReLU(),
            "layer2": stages["layer2"],
            "fc": nn.PReLU(),
        }
    )
    with pytest.raises(ConfigError, match=r"ambiguous.*layer1, layer2"):
        plan(model, layer_decay=0.5)
    planned = rates(plan(model, layer_decay={"rate": 0.5, "layers": ["layer1", "layer2"]}))
    names = ("conv.weight", "layer1.0.0.bias", "layer1.1.0.bias", "down.weight", "layer2.0.0.bias", "fc.weight")
    assert [planned[name] for name in names] == [1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 4, 1]


def test_first_last_and_bias_multipliers():
    planned = rates(plan(mlp(), first_layer_lr_mult=2, last_layer_lr_mult=3, bias_lr_mult=5))
    assert planned == {"0.weight": 2, "1.weight": 1, "2.weight": 1, "4.weight": 3} | {f"{n}.bias": 5 for n in "0124"}


def test_rules_combine_with_each_other_and_with_no_decay():
    rules = {
        "backbone": {"regex": r"^[012]\.", "lr_mult": 0.1},
        "linear": {"type": "Linear", "ndim": 2, "lr": 4, "wd_mult": 2, "betas": "0.5,0.6"},
        "late": {"match": ["2.*"], "lr": 8, "lr_mult": 0.5},
        "decays": {"match": "4.bias", "weight_decay": 0.3},
    }
    planned = plan(mlp(), no_decay=["norm", "bias"], rules=rules)
    found = {
        name: (planned[name].lr, planned[name].weight_decay) for name in ("1.weight", "0.weight", "2.weight", "4.bias")
    }
    assert found == {"1.weight": (0.1, 0), "0.weight": (0.4, 2e-4), "2.weight": (0.4, 2e-4), "4.bias": (1, 0.3)}
    assert planned["1.weight"].why == "no_decay: norm, rule backbone"
    assert [group["betas"] for group in planned.param_groups() if "0.weight" in group["param_names"]] == [[0.5, 0.6]]


def test_groups_follow_the_rules_and_not_their_values():
    def names(lr_mult):
        groups = plan(mlp(), no_decay="bias", rules={"r": {"match": "4.*", "lr_mult": lr_mult}}).param_groups()
        return [group["param_names"] for group in groups]

    assert names(0) == names(1) == names(10)
    assert len(names(1)) == 4


def test_a_multiplier_moves_that_much_and_keeps_its_ratio_under_torchs_schedulers():
    model = nn.ModuleDict({"slow": nn.PReLU(init=0), "fast": nn.PReLU(init=0)})
    optimizer, _ = Recipe({"sgd": {"lr": 1}}, {"rules": {"r": {"match": "slow.*", "lr_mult": 0.1}}}).build(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for expected in (1, 1.5):
        for weight in model.parameters():
            weight.grad = torch.ones(1)
        optimizer.step(), scheduler.step()
        assert (model.slow.weight.item(), model.fast.weight.item()) == pytest.approx((-0.1 * expected, -expected))


@pytest.mark.parametrize("follows", [True, False])
@pytest.mark.parametrize("key", ["sgd", "adamw", "decoupled_adamw", "decoupled_sgdw"])
def test_apply_lr_mult_to_wd_decides_the_shrink_in_every_decay_style(key, follows):
    model = nn.ModuleDict({"slow": nn.PReLU(init=1), "fast": nn.PReLU(init=1)}).double()
    groups = {"apply_lr_mult_to_wd": follows, "rules": {"r": {"match": "slow.*", "lr_mult": 0.25}}}
    optimizer, _ = Recipe({key: {"lr": 0.5, "weight_decay": 1e-4}}, groups).build(model)
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    optimizer.step()
    assert (1 - model.slow.weight.item()) / (1 - model.fast.weight.item()) == pytest.approx(0.25 if follows else 1)


def test_freezing_happens_at_build_and_may_be_built_again():
    model = mlp()
    recipe = Recipe("adamw", {"rules": {"r": {"match": "0.*", "freeze": True}}})
    assert recipe.plan(model)["0.weight"].frozen and model[0].weight.requires_grad
    for _ in range(2):
        optimizer, _ = recipe.build(model)
        assert (len(optimizer.param_groups[0]["params"]), model[0].weight.requires_grad) == (6, False)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ("param_groups:\n rules:\n  r: {match: '5.weigh', lr_mult: 1}", r":4: .*r.match.*matches no parameter.*weight"),
        ("param_groups: {rules: {r: {regex: '(', lr_mult: 1}}}", "does not compile"),
        ("param_groups: {rules: {r: {type: Liner, lr_mult: 1}}}", "Nearest: Linear"),
        ("param_groups: {rules: {r: {match: '1.*', ndim: 2, lr_mult: 1}}}", "matches them all"),
        ("param_groups: {rules: {r: {match: '*', momentum: 0.9}}}", "unknown key 'momentum'"),
        ("param_groups: {rules: {r: {match: '*', lr: -1}}}", r"r\.lr: must be at least 0"),
        ("param_groups: {rules: {r: {match: '*'}}}", "sets nothing"),
        ("param_groups: {rules: {r: {lr_mult: 2}}}", "selects"),
        ("param_groups: {rules: {r: {match: '*', freeze: true}}}", "nothing to train"),
        ("param_groups: {layer_decay: {rate: 0.5, layers: block}}", "unknown block list"),
        ("param_groups: {apply_lr_mult_to_wd: false}", "cannot be kept apart"),
        ("param_groups: {rules: {r: {match: '0.*', freeze: true}}}\nclip: {exclude: [head]}", ":3: clip.exclude"),
        ("param_groups: {rules: {r: {match: '0.*', freeze: true}}}\nmax_duration: 3ep", "steps_per_epoch"),
        ("clip: {scheduler: cosine_decay}", "threshold to 0"),
        ("clip: {scheduler: {constant: {t_warmup: 5}}}", "alpha_warmup"),
    ],
)
def test_bad_input_is_named_and_leaves_the_model_alone(sections, message, write):
    model = mlp()
    with pytest.raises(ConfigError, match=message):
        Recipe.load(write(f"optimizer: adam\n{sections}")).build(model)
    assert all(weight.requires_grad for weight in model.parameters())


def test_a_model_with_nothing_to_train_or_no_shapes_yet():
    with pytest.raises(ConfigError, match="nothing to train"):
        plan(mlp().requires_grad_(False))
    with pytest.raises(ConfigError, match="lazy"):
        plan(nn.LazyLinear(3))


def test_a_value_that_every_group_overrides_draws_a_warning():
    with pytest.warns(UserWarning, match="lr=0.5 has no effect"):
        Recipe({"adamw": {"lr": 0.5}}, {"rules": {"r": {"match": "*", "lr": 0.1}}}).build(mlp())


def test_the_table_folds_blocks_and_prints_names_as_typed():
    table = str(plan(Tower(), layer_decay=0.5, rules={"[bold]x[/] :smile:": {"match": "head.*", "freeze": True}}))
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in table.splitlines()}
    assert rows["blocks.[0-2].0.weight"] == "3 48 0.125 to 0.5 0.0001 fp32 - fp32 layer_decay: block 0-2"
    assert rows["head.weight"] == "1 8 frozen fp32 layer_decay: head, rule [bold]x[/] :smile:"


def test_an_optional_rule_still_applies_to_what_it_matches():
    rules = {"a": {"match": ["bias", "absent.*"], "exclude": "gone", "type": ["Linear", "Conv2d"], "optional": True}}
    rules = {"a": {**rules["a"], "lr_mult": 10}, "b": {"match": "absent", "optional": True, "lr_mult": 3}}
    plan = Recipe.load({"optimizer": {"sgd": {"lr": 1}}, "param_groups": {"rules": rules}}).plan(nn.Linear(1, 1))
    assert (plan["weight"].lr, plan["bias"].lr) == (1, 10)
