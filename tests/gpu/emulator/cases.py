"""What is run in the emulator. The cases named `planted` test the emulator itself."""

from __future__ import annotations

import re
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from optim_hparams import Clip
from optim_hparams.backends import choice
from optim_hparams.backends.triton import codegen, products
from optim_hparams.params import eight_bit

from . import driver
from .comparisons import (
    F16,
    FUSED,
    MANY,
    MORE_STORAGES,
    STORAGES,
    agrees,
    coarse,
    differing,
    near_the_limit,
    noise,
    smooth,
    sometimes_bad,
    wild,
)
from .kernel import Kernel
from .ptx import loose

Edit = tuple[str, str]  # a pattern, and what replaces it


def every_code() -> str:
    """With every scale. Under the two largest, a code beyond fp32's range is inf to one kernel and NaN to the other."""
    scales = torch.tensor([*range(1, 226), *range(257, 498)], dtype=torch.int16).repeat_interleave(4)
    codes = torch.arange(64 * len(scales)).to(torch.uint8)
    ours, theirs = (
        eight_bit.decode(codes.cuda(), scales.cuda()).cpu().double(),
        eight_bit.decode(codes, scales).double(),
    )
    excused = ((scales == 225) | (scales == 497)).repeat_interleave(64) & ours.isinf() & theirs.isnan()
    assert not (count := differing(ours[~excused], theirs[~excused])), f"{count} of {len(codes)} differ"
    return f"{len(codes)} to the bit, but for {int(excused.sum())} that are inf for NaN"


def encoding() -> str:
    """As when a checkpoint's fp32 state is loaded into 8 bits."""
    floats, ends = wild((60_001,), 0, 0).float(), []
    for device in ("cuda", "cpu"):
        codes, scales = (
            torch.empty(60_001, dtype=torch.uint8, device=device),
            torch.empty(938, dtype=torch.int16, device=device),
        )
        eight_bit.encode(floats.to(device), codes, scales)
        ends.append(torch.cat([codes.cpu(), scales.cpu()]).double())
    assert not (count := differing(*ends)), f"{count} of {len(floats)} differ"
    return f"{len(floats)} to the bit"


def product(sm: int, count: int, n: int, k: int, offset: int = 0) -> str:
    """Against float64, to the last place of fp16. `added` is not quite symmetric, but the result must be."""

    def placed(values: Tensor) -> Tensor:
        return torch.empty(offset + values.numel(), dtype=F16, device="cuda")[offset:].view(values.shape).copy_(values)

    x = placed(noise((count, n, k), 0) / k**0.5)
    with driver.on(sm):
        gram = products.symmetric_product(x, x)
        other = placed(gram * 0.7)
        second = products.symmetric_product(gram, other, other, 2.0315, -4.775)
    x, gram, other, second = (each.cpu().double() for each in (x, gram, other, second))
    for found, right in (gram, x @ x.mT), (second, 2.0315 * (gram @ other.mT).tril() - 4.775 * other):
        assert torch.equal(found, found.mT), "not symmetric"
        assert torch.allclose(found.tril(), right.tril(), 2**-10, 1e-5), (
            f"differs by {(found - right).tril().abs().max():.1e}"
        )
    return "symmetric, and within a last place"


def muon_in_fp16(sm: int) -> str:
    """The default iteration, with the product's self-check."""
    with (
        driver.on(sm),
        mock.patch.object(products, "launch", wraps=products.launch) as launch,
        mock.patch.dict(choice._faults),
    ):
        for key in [key for key in choice._faults if type(key[2]).__name__ == "Product"]:
            del choice._faults[key]
        result = agrees(
            "Muon",
            tensors=[((144, 208), 0, 0), ((208, 144), 1, 0), ((144, 144), 0, 1)],
            gradient=smooth,
            steps=1,
            limit=1e-2,
            ns_dtype="auto",
        )
    assert launch.call_count > 20, "the product was not used"
    return result


def planted(case: Callable[[], str], expected: str, source: Edit | None = None, code: Edit | None = None) -> str:
    """`case` must fail if a pattern is replaced in the kernels' Triton source or in their PTX."""

    def edited(*args: Any, sound: Callable[..., str] = codegen.source) -> str:
        return re.sub(*source, sound(*args)) if source else sound(*args)

    with (
        mock.patch.object(codegen, "source", edited),
        mock.patch.object(driver, "edit", code and partial(re.sub, *code)),
        mock.patch.dict(choice._faults, clear=True),
        mock.patch.object(driver, "faults", []),
        mock.patch.dict(driver.kernels),
        mock.patch.dict(loose),
    ):
        try:
            case()
        except Exception as error:
            assert re.search(expected, str(error)), f"failed for another reason: {error}"
            return f"caught: {re.search(f'({expected})[^,.]*', str(error))[0]}"
    raise AssertionError("not caught")


def arithmetic() -> str:
    """The emulator's multiply-add against fractions, where rounding twice would go wrong, and its bf16."""
    random = np.random.default_rng(0)
    a, b, c = (random.standard_normal((3, 128)) * 2.0 ** random.integers(-70, 8, (3, 128))).astype("f4")
    a[:32], b[:32], c[:32] = 1 + 2.0**-12, 1 + 2.0**-12, 2.0**-80 * random.choice([-1, 1], 32)
    data = np.stack([a, b, c, c], 1)
    Kernel(""".entry k(.param .u64 p) .reqntid 128 { .reg .b32 %r<5>; .reg .b64 %rd<2>; .reg .b16 %h;
        ld.param.b64 %rd0, [p];
        mov.u32 %r4, %tid.x; mad.wide.u32 %rd1, %r4, 16, %rd0;
        ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%rd1];
        fma.rn.f32 %r3, %r0, %r1, %r2; cvt.rn.bf16.f32 %h, %r2; cvt.f32.bf16 %r2, %h;
        mul.rn.ftz.f32 %r1, %r0, %r1;
        st.global.v4.b32 [%rd1], {%r0, %r1, %r2, %r3}; ret; }""").launch(
        (1, 1, 1), [data.ctypes.data], 0, [(data.ctypes.data, data.ctypes.data + data.nbytes)]
    )
    for x, y, z, found in zip(a, b, c, data[:, 3]):
        right = Fraction(float(x)) * Fraction(float(y)) + Fraction(float(z))
        assert all(
            abs(Fraction(float(found)) - right) <= abs(Fraction(float(np.nextafter(found, np.float32(side)))) - right)
            for side in (-9e9, 9e9)
        )
    assert (data[:, 2] == torch.from_numpy(c).bfloat16().float().numpy()).all() and (
        data[:, 1] == np.where(abs(a * b) < 2.0**-126, 0, a * b)
    ).all()
    return "right"


ADAMW, EIGHT = partial(agrees, "AdamW", backend="auto"), partial(agrees, "AdamW", "8bit stochastic")
UNCLIPPED = {"clip": None, "nonfinite": "propagate"}
CASES = {
    "planted nothing, arithmetic": arithmetic,
    "planted alignment hint": partial(planted, ADAMW, "misaligned global", source=(r"% 16 == 0", "% 4 == 0")),
    "planted missing mask": partial(
        planted, ADAMW, "global access out of bounds", source=(r"(tl\.store\(.*), mask=mask", r"\1")
    ),
    "planted missing barriers": partial(planted, ADAMW, "race in shared", code=(r"bar\.sync\s+0;", "")),
    "planted shared chunk": partial(
        planted, ADAMW, "race in global", source=(r"program_id\(0\)", "program_id(0) // 2")
    ),
    "planted missing barrier in the product": partial(
        planted, partial(product, 80, 1, 144, 208), "race in", code=(r"(?s)(st\.global.*?)bar\.sync\s+0;", r"\1")
    ),
    "planted missing wait": partial(
        planted,
        partial(product, 80, 1, 144, 208),
        "differs|symmetric|race",
        code=(r"cp\.async\.wait_group\s+[1-9];", ""),
    ),
    "planted flush to zero": partial(planted, EIGHT, "wrong results|differ", code=(r"mul\.rn\.f32", "mul.rn.ftz.f32")),
    "planted unknown instruction": partial(planted, ADAMW, "Unknown", code=(r"sqrt\.rn", "sqrt.rz")),
}
CASES |= {f"{name} {storage}": partial(agrees, name, storage) for storage in STORAGES for name in FUSED}
CASES |= {
    f"AdamW {storage}": partial(agrees, "AdamW", storage, limit=1e-14 if storage == "fp64" else None)
    for storage in MORE_STORAGES
}
for storage in (*STORAGES, "fp32 8bit", "bf16 nearest", "fp16 stochastic"):
    CASES[f"wild gradients, AdamW {storage}"] = partial(agrees, "AdamW", storage, gradient=wild, steps=4, **UNCLIPPED)
CASES["wild gradients, SGD fp32 8bit"] = partial(
    agrees, "SGD", "fp32 8bit", [((40_001,), 0, 0), ((20_001,), 1, 1)], wild, 4, weight_decay=0.0, **UNCLIPPED
)
for name, storage in (
    ("AdamW", "fp32"),
    ("AdamW", "8bit kahan"),
    ("Lamb", "fp32"),
    ("Adafactor", "fp32"),
    ("Muon", "fp32"),
    ("Prodigy", "fp32"),
):
    CASES[f"tiny gradients, {name} {storage}"] = partial(
        agrees, name, storage, gradient=partial(coarse, scale=2.0**-100), weight_decay=0.1
    )
    CASES[f"huge gradients, {name} {storage}"] = partial(
        agrees, name, storage, gradient=partial(coarse, scale=2.0**100)
    )
    CASES[f"skipping, {name} {storage}"] = partial(agrees, name, storage, gradient=sometimes_bad, steps=5, skips=3)
for name, storage in ("AdamW", "fp32"), ("AdamW", "8bit kahan"), ("Lamb", "8bit stochastic"), ("Prodigy", "fp32"):
    CASES[f"offload, {name} {storage}"] = partial(agrees, name, storage, offload=True)
CASES |= {
    f"many tensors, {name}": partial(agrees, name, tensors=MANY, steps=2)
    for name in ("AdamW", "Lamb", "Adafactor", "Prodigy")
}
CASES |= {f"clip {kind}": partial(agrees, "AdamW", clip=Clip(kind, 0.5)) for kind in ("per_param", "value", "adaptive")}
CASES |= {
    "the largest block": partial(agrees, "SGD", "fp32 8bit", [((4096,), 0, 0)], near_the_limit, 1, **UNCLIPPED),
    "decoding every code": every_code,
    "encoding wild values": encoding,
    "several chunks of sums": partial(
        agrees, "AdamW", tensors=[((70_001,), 0, 0), ((33_000,), 0, 1)], gradient=smooth, steps=2, limit=1e-6
    ),
    "switches, add-ons": partial(
        agrees, "AdamW", "8bit stochastic", amsgrad=True, cautious=True, cautious_decay=True, ema_decay=0.9, limit=5e-3
    ),
    "switches, centered": partial(agrees, "RMSprop", centered=True),
    "switches, nesterov": partial(agrees, "SGD", nesterov=True),
    "switches, rectified": partial(agrees, "RAdam", steps=7),
}
for sm in (80, 90):
    for shape in (1, 144, 208), (2, 272, 320), (2, 130, 200), (3, 7, 9), (1, 1, 1), (1, 144, 208, 1):
        CASES[f"product sm_{sm} {'x'.join(map(str, shape[:3]))}{' misaligned' * len(shape[3:])}"] = partial(
            product, sm, *shape
        )
    CASES[f"product sm_{sm} in Muon"] = partial(muon_in_fp16, sm)
QUICK = [
    "planted alignment hint",
    "planted missing barriers",
    "planted nothing, arithmetic",
    "AdamW fp32",
    "AdamW 8bit stochastic",
    "Adafactor fp32",
    "Prodigy fp32",
    "wild gradients, AdamW 8bit stochastic",
    "decoding every code",
    "the largest block",
    "huge gradients, AdamW fp32",
    "skipping, AdamW fp32",
    "offload, AdamW fp32",
    "product sm_80 1x144x208",
    "product sm_90 1x144x208",
]
