import re

import pytest
import torch

from optim_hparams import Recipe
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
