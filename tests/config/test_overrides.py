import argparse
import json

import pytest

from optim_hparams import ConfigError, Recipe

BASE = {
    "optimizer": {"adamw": {"lr": 1, "weight_decay": 0.1, "betas": "0.5,0.6", "amsgrad": True}},
    "param_groups": {"rules": {"head": {"match": "head.*", "lr": "${optimizer.adamw.lr}"}}},
    "clip": {"type": "value"},
    "scheduler": "cosine_decay",
}


def value_at(recipe, path):
    data = recipe.to_dict()
    for key in path.split("."):
        data = data[key]
    return data


def through_argparse(words, write):
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int)
    parser.add_argument("data")
    Recipe.add_arguments(parser)
    args = parser.parse_args(["-f", str(write(json.dumps(BASE))), *words, "--epochs", "3", "images"])
    assert (args.epochs, args.data) == (3, "images")
    return Recipe.from_args(args)


@pytest.mark.parametrize(
    ("words", "path", "expected"),
    [
        *(
            (words, "optimizer.adamw.lr", 1e-4)
            for words in ("--optimizer.adamw.lr 1e-4", "--optimizer.lr=1e-4", "--lr 1e-4", "optimizer.lr=1e-4",
                          "--optimizers.AdamW.lr 1e-4", "+lr=1e-4", "--lr 5 --lr=0.0001")
        ),
        *(
            (f"--betas {betas}", "optimizer.adamw.betas", [0.9, 0.95])
            for betas in ("0.9 0.95", "0.9,0.95", "[0.9,0.95]", "[0.9, 0.95]", "(0.9, 0.95)")
        ),
        ("--beta2=0.99", "optimizer.adamw.betas", [0.5, 0.99]),
        ("--beta1 0 --beta2 0.99", "optimizer.adamw.betas", [0, 0.99]),
        ("--weight-decay 0", "optimizer.adamw.weight_decay", 0),
        ("--no-amsgrad", "optimizer.adamw.amsgrad", False),
        ("--amsgrad=False", "optimizer.adamw.amsgrad", False),
        ("--amsgrad no --amsgrad", "optimizer.adamw.amsgrad", True),
        ("--lr 7", "param_groups.rules.head.lr", 7),
        ("param_groups.rules.head.lr_mult=5", "param_groups.rules.head.lr_mult", 5),
        ("param_groups.rules.head.regex=[ab]", "param_groups.rules.head.regex", "[ab]"),
        ("--param_groups.no_decay bias norm", "param_groups.no_decay", ["bias", "norm"]),
        ("--param-groups.layer-decay 0.5", "param_groups.layer_decay.rate", 0.5),
        ("--clip 2", "clip", Recipe("sgd", clip={"type": "value", "threshold": 2}).to_dict()["clip"]),
        ("--clip null", "clip", None),
        ("--scheduler.t_warmup 5%", "scheduler.cosine_decay.t_warmup", "5%"),
        ("--scheduler.milestones 1ep 2ep --scheduler multistep", "scheduler.multistep.milestones", ["1ep", "2ep"]),
        ("--max-duration 100 --kernel.backend torch", "max_duration", "100ba"),
    ],
)  # fmt: skip
def test_overrides_beat_the_file_directly_and_through_argparse(words, path, expected, write):
    recipe = Recipe.load(BASE, words.split())
    assert value_at(recipe, path) == expected
    assert through_argparse(words.split(), write) == recipe


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--lrr 5", "--lrr: .*did you mean 'lr'"),
        ("--momentum 0.9", "unknown field of adamw 'momentum'"),
        ("--optimizer.sgd.lr 1", "the optimizer is adamw, not sgd"),
        ("--lr", "needs a value"),
        ("--lr -1", "--lr: optimizer.adamw.lr: must be at least 0"),
        ("--lr 1 2", "expected a number"),
        ("--beta1 1.5", "--beta1: .*below 1"),
        ("--optimizer adamx", "did you mean"),
        ("--schedulr.t_max 1", "did you mean 'scheduler'"),
        ("--clip.treshold 1", "--clip.treshold: .*did you mean 'threshold'"),
        ("--scheduler", "needs a name"),
        ("stray", "not an override"),
    ],
)
def test_a_bad_override_is_named(words, message):
    with pytest.raises(ConfigError, match=message):
        Recipe.load(BASE, words.split())


def test_switching_optimizer_keeps_shared_fields_and_warns():
    source = {"optimizer": BASE["optimizer"]}
    with pytest.warns(UserWarning, match="no betas, amsgrad.*from decay scaled by lr to L2 decay"):
        recipe = Recipe.load(source, ["--momentum", "0.9", "--optimizer", "sgd"])
    assert recipe == Recipe({"sgd": {"lr": 1, "weight_decay": 0.1, "momentum": 0.9}})


def test_flags_alone_and_a_mapping_of_overrides():
    expected = Recipe({"sgd": {"lr": 0.5}})
    assert Recipe.load({}, "--optimizer sgd --lr 0.5") == Recipe.load({}, {"optimizer.sgd.lr": 0.5}) == expected


def test_the_users_parser_keeps_its_own_flags_and_judges_unknown_ones(capsys):
    parser = argparse.ArgumentParser()
    parser.add_argument("--eps")
    parser.add_argument("--note")
    parser.add_argument("data", nargs="?")
    Recipe.add_arguments(parser)
    args = parser.parse_args(["--optimizer", "adam", "--eps", "mine", "--note", "lr=3", "--amsgrad", "images"])
    assert (args.eps, args.note, args.data) == ("mine", "lr=3", "images")
    assert Recipe.from_args(args) == Recipe({"adam": {"amsgrad": True}})
    for words, printed in (
        (["--lrr=5"], "unrecognized arguments: --lrr=5"),
        (["--optimizer", "sgd", "-h"], "--nesterov"),
    ):
        with pytest.raises(SystemExit):
            parser.parse_args(words)
        assert printed in "".join(capsys.readouterr())


def test_switching_to_an_optimizer_that_finds_its_own_lr_warns_of_the_files():
    with pytest.warns(UserWarning, match="prodigy's lr is usually 1, so the file's lr will not suit prodigy"):
        assert Recipe.load({"optimizer": {"adamw": {"lr": 2e-3}}}, ["--optimizer", "prodigy"]).optimizer.lr == 2e-3
