"""Fine-tuning a pretrained model in bf16, as transformers loads it, beside the same run in fp32."""

from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from optim_hparams import Recipe

from .measure import table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_STEPS, _BATCH, _LENGTH, _HELD_OUT = 40, 1, 128, 12


class _SumInFp32(TorchFunctionMode):
    """Linear layers as bf16 hardware computes them: summed in fp32, then rounded. Most CPUs lack the instructions."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not nn.functional.linear:
            return function(*args, **kwargs or {})
        return function(*(None if arg is None else arg.float() for arg in args)).to(args[0].dtype)


def _fine_tune(rows: Tensor, dtype: torch.dtype, overrides: dict[str, str], device: str) -> tuple[float, float, str]:
    """The held-out loss before and after, and the back ends that stepped."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).to(device)
    optimizer, scheduler = Recipe.load(Path(__file__).with_suffix(".yaml"), overrides).build(model)

    def loss_on(batch: Tensor) -> Tensor:
        with _SumInFp32():
            return model(batch, labels=batch).loss

    with torch.no_grad():
        before = loss_on(rows[:_HELD_OUT]).item()
    for batch in rows[_HELD_OUT:].split(_BATCH)[:_STEPS]:
        loss_on(batch).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return before, loss_on(rows[:_HELD_OUT]).item(), ", ".join(optimizer.backends)


def smollm2(device: str) -> str:
    from transformers import AutoTokenizer

    text = "\n".join(dict.fromkeys(topics.values()))
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)
    rows = tokens[: len(tokens) // _LENGTH * _LENGTH].view(-1, _LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].to(device)
    runs = {
        ("fp32", "not set"): _fine_tune(rows, torch.float32, {}, device),
        ("bf16", "not set"): _fine_tune(rows, torch.bfloat16, {}, device),
        **{
            ("bf16", name): _fine_tune(rows, torch.bfloat16, {"kernel.rounding": name}, device)
            for name in ("kahan", "nearest")
        },
    }
    in_fp32 = runs["fp32", "not set"][0] - runs["fp32", "not set"][1]
    lines = (
        [*setup, f"{before:.3f}", f"{after:.3f}", f"{(before - after) / in_fp32:.0%}", backends]
        for setup, (before, after, backends) in runs.items()
    )
    headings = ["weights", "rounding", "held-out loss before", "after", "share of fp32's fall", "back end"]
    return table(f"Fine-tuning {MODEL}", headings, lines)
