import re

import pytest
import torch
import torch_optimizer

from optim_hparams import Recipe
from tests.helpers import assert_identical, mlp, train
from tests.manual.pages import FENCE, PAGES, sections, text_of

WITH_CODE = [page for page in PAGES if FENCE.search(text_of(page)) and page not in ("trainers", "finetuning")]
TRAINERS = sections("trainers")


@pytest.mark.parametrize("page", WITH_CODE)
def test_a_pages_blocks_run_and_print_what_it_shows(page, reader, tmp_path):
    if page == "distributed" and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch's FSDP2 needs a GPU")
    reader.follow(text_of(page))
    for path in tmp_path.glob("*.yaml"):
        assert path.name == "broken.yaml" or Recipe.load(path)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("optimizer", [{"adam": {"weight_decay": 0.1, "ema_decay": 0.9}}, "rmsprop_tf", "nadam"])
def test_a_distributed_checkpoint_resumes_exactly_when_parameters_never_had_a_gradient(optimizer, reader):
    reader.follow(sections("checkpoints")[""] + sections("checkpoints")["Distributed checkpoints"])
    recipe = Recipe.load({"optimizer": optimizer, "scheduler": "cosine_decay", "max_duration": 8})
    model, resumed = mlp(), mlp()
    torch.nn.init.ones_(resumed[0].weight)
    first, second = recipe.build(model), recipe.build(resumed)
    train(first[0], model[2:].parameters(), 3, first[1])
    model.zero_grad()
    reader.names["save"]("saved", model, *first)
    reader.names["load"]("saved", resumed, *second)
    for own, (built, scheduler) in ((model, first), (resumed, second)):
        train(built, own.parameters(), range(3, 6), scheduler)
    assert_identical(resumed.state_dict(), model.state_dict())
    assert_identical(second[0].state_dict()["state"], first[0].state_dict()["state"])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("key", "theirs", "arguments"),
    [
        ("muon", getattr(torch.optim, "Muon", None), {}),
        ("lamb", torch_optimizer.Lamb, {}),
        ("lars", torch_optimizer.LARS, {"momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1}),
        ("adafactor", torch.optim.Adafactor, {}),
    ],
)
def test_a_distributed_checkpoint_of_the_class_that_release_0_1_0_used_opens(key, theirs, arguments, reader):
    if theirs is None:
        pytest.skip("this torch has no Muon")
    reader.follow(sections("checkpoints")[""] + sections("checkpoints")["Distributed checkpoints"])
    model, resumed = (torch.nn.Linear(4, 3, bias=False) for _ in range(2))
    old = theirs(model.parameters(), **arguments)
    new, scheduler = Recipe.load({"optimizer": {key: arguments}}).build(resumed)
    train(old, model.parameters(), 3)
    reader.names["save"]("saved", model, old, scheduler)
    reader.names["load"]("saved", resumed, new, scheduler)
    train(old, model.parameters(), range(3, 6)), train(new, resumed.parameters(), range(3, 6))
    # torch's Muon iterates in bf16. These steps move a weight by about 0.002.
    torch.testing.assert_close(resumed.weight, model.weight, rtol=0, atol=1e-4 if key == "muon" else 1e-6)


def test_fine_tuning_gpt2_lowers_the_loss(reader):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    reader.follow(text_of("finetuning"))
    assert len(reader.names["losses"]) == 20


def assert_trained_as_by_torch_alone(model, names):
    expected = names["new_model"]()
    optimizer = torch.optim.AdamW(expected.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
    for _ in range(8):
        optimizer.zero_grad()
        names["mse_loss"](expected(names["inputs"]), names["targets"]).backward()
        assert torch.nn.utils.clip_grad_norm_(expected.parameters(), 0.5) > 0.5
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("heading", [heading for heading, text in TRAINERS.items() if heading and "model = " in text])
def test_each_trainer_ends_on_torchs_weights(heading, reader):
    reader.follow(TRAINERS[""] + TRAINERS[heading])
    assert_trained_as_by_torch_alone(reader.names["model"], reader.names)


def test_lightning_may_clip_by_itself(reader):
    reader.follow(TRAINERS[""] + TRAINERS["Lightning"])
    reader.names["recipe"].clip = None
    fit = reader.names["fit"]
    fit(gradient_clip_val=0.5)
    assert_trained_as_by_torch_alone(fit("runs/step=4.ckpt", gradient_clip_val=0.5), reader.names)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", FENCE.sub("", text_of(page))):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists()
        if anchor:
            assert anchor in [
                re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in sections(target.stem)
            ]
