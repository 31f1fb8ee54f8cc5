"""What a user finds without the manual: docstrings, importable types, and how results print."""

import ast
import doctest
import inspect

import pytest
import torch
import yaml

import optim_hparams
from optim_hparams import Recipe, hparams, optim, registry, scheduler_registry
from optim_hparams.optim.options import OPTIONS
from tests.helpers import FUSED, run_python

CLASSES = [registry[key].optimizer_cls for key in FUSED]


@pytest.mark.parametrize("cls", CLASSES)
def test_an_optimizers_help_describes_every_option_once(cls):
    for name in OPTIONS:
        assert cls.__doc__.count(f"\n    {name}: ") == 1
    assert "state_dtype" in ast.get_docstring(ast.parse(inspect.getsource(cls)).body[0])  # what an editor reads


@pytest.mark.parametrize("documented", [*CLASSES, Recipe, hparams.OptimizerHparams.initialize_object])
def test_a_docstrings_example_gives_an_optimizer_that_trains(documented):
    model = torch.nn.Linear(4, 4)
    names = {**vars(optim), "Recipe": Recipe, "registry": registry, "model": model}
    for example in doctest.DocTestParser().get_examples(documented.__doc__):
        exec(example.source, names)
    before = model.weight.detach().clone()
    model(torch.ones(4)).sum().backward()
    names["optimizer"].step()
    assert (model.weight < before).all()
    assert documented not in CLASSES or type(names["optimizer"]) is documented


@pytest.mark.parametrize("table", [registry, scheduler_registry])
def test_an_editor_is_told_the_class_of_every_built_in_key(table):
    functions = [node for node in ast.walk(ast.parse(inspect.getsource(type(table)))) if hasattr(node, "returns")]
    hints = [(node.args.args[1].annotation, node.returns) for node in functions if node.name == "__getitem__"]
    told = {key.slice.value: cls.slice.attr for key, cls in hints if isinstance(key, ast.Subscript)}
    assert told == {key: table[key].__name__ for key in table._built_in}


def test_what_public_calls_return_can_be_imported_and_read():
    model, recipe = torch.nn.Linear(3, 1), Recipe("sgd", scheduler={"constant": {"alpha": 0.5}}, max_duration=10)
    plan, (optimizer, scheduler) = recipe.plan(model), recipe.build(model)
    model(torch.full((3,), 2.0)).sum().backward()
    with optimizer.recording() as record:
        optimizer.step()

    assert isinstance(optimizer, optim.ClippingOptimizer)
    assert (type(record), type(record["bias"])) == (optim.Record, optim.Norms)
    for result in (plan, plan["bias"], plan.memory(), scheduler, recipe.param_groups, recipe.kernel):
        assert type(result) is getattr(optim_hparams, type(result).__name__)
    assert repr(scheduler) == "Scheduler(step=0, max_steps=10, main_lr=0.0005)"
    assert repr(plan.memory()) == "Memory(weights=16, gradients=16, state=8, host_state=0)"
    assert [line.split()[:2] for line in repr(record).splitlines()[1:]] == [["weight", "3.464"], ["bias", "1"]]
    assert Recipe.load(yaml.safe_load(str(recipe))) == recipe


def test_every_public_name_can_be_imported_without_the_extras():
    blocked = "import sys; sys.modules.update(dict.fromkeys(['optuna', 'matplotlib', 'sklearn', 'hydra']))"
    assert run_python("-c", f"{blocked}; from optim_hparams import *; print(SearchResult.__name__)") == "SearchResult\n"
