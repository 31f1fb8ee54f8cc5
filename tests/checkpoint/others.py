"""Other libraries' real optimizers, each with ours and with how near the two must stay."""

import pytest
import torch

from optim_hparams import optim
from tests.helpers import timm_optimizer


def their_class(path):
    module, _, name = path.rpartition(".")
    if module.startswith("timm."):
        return timm_optimizer(module.removeprefix("timm.optim."), name)
    return getattr(pytest.importorskip(module), name)


def make_theirs(path, params, **arguments):
    if path == "transformers.optimization.Adafactor":
        arguments = {"relative_step": False, "scale_parameter": False, **arguments}
    theirs = their_class(path)(params, **{"lr": 0.01, "weight_decay": 0.1, **arguments})
    if hasattr(theirs, "train"):
        theirs.train()
    return theirs


# The last number is a share of how far the weights move. Each library rounds its 8-bit state in a way of its own.
EXACT, ROUNDED = 1e-4, 0.15
OTHERS = [
    ("torch.optim.Adam", {"amsgrad": True}, optim.Adam, EXACT),
    ("torch.optim.AdamW", {"betas": (0.8, 0.9)}, optim.AdamW, EXACT),
    ("torch.optim.RAdam", {}, optim.RAdam, EXACT),
    ("torch.optim.SGD", {"momentum": 0.9, "nesterov": True}, optim.SGD, EXACT),
    ("torch.optim.RMSprop", {"momentum": 0.5}, optim.RMSprop, EXACT),
    ("torch.optim.Adafactor", {}, optim.Adafactor, EXACT),
    ("bitsandbytes.optim.AdamW32bit", {"betas": (0.8, 0.9)}, optim.AdamW, EXACT),
    ("bitsandbytes.optim.Adam", {}, optim.AdamW, EXACT),
    ("bitsandbytes.optim.AdamW8bit", {}, optim.AdamW, ROUNDED),
    ("bitsandbytes.optim.Lion", {}, optim.Lion, EXACT),
    ("bitsandbytes.optim.Lion8bit", {}, optim.Lion, 2 * ROUNDED),  # a sign magnifies it
    ("bitsandbytes.optim.SGD", {"momentum": 0.9}, optim.SGD, EXACT),
    ("bitsandbytes.optim.RMSprop", {"alpha": 0.9}, optim.RMSprop, EXACT),
    ("bitsandbytes.optim.AdEMAMix", {"t_alpha": 30, "t_beta3": 30}, optim.AdEMAMix, EXACT),
    ("bitsandbytes.optim.AdEMAMix8bit", {}, optim.AdEMAMix, ROUNDED),
    ("torchao.optim._AdamW", {}, optim.AdamW, EXACT),
    ("torchao.optim.AdamW8bit", {}, optim.AdamW, ROUNDED),
    ("torchao.optim.Adam8bit", {}, optim.Adam, ROUNDED),
    ("torchao.optim.AdamWFp8", {}, optim.AdamW, ROUNDED),
    ("timm.optim.adamw.AdamWLegacy", {"caution": True}, optim.AdamW, EXACT),
    ("timm.optim.lion.Lion", {"caution": True}, optim.Lion, EXACT),
    ("timm.optim.rmsprop_tf.RMSpropTF", {"momentum": 0.9}, optim.RMSpropTF, EXACT),
    ("timm.optim.lamb.Lamb", {"max_grad_norm": None, "trust_clip": True, "caution": True}, optim.Lamb, EXACT),
    ("timm.optim.lamb.Lamb", {"max_grad_norm": None, "bias_correction": False}, optim.Lamb, EXACT),
    ("timm.optim.lars.Lars", {"momentum": 0.9, "trust_coeff": 0.5}, optim.LARS, EXACT),
    ("transformers.optimization.Adafactor", {"beta1": 0.9}, optim.AdafactorHF, EXACT),
    ("torch_optimizer.Lamb", {}, optim.Lamb, EXACT),
    ("torch_optimizer.LARS", {"momentum": 0.9, "trust_coefficient": 0.5}, optim.LARS, EXACT),
    ("torch_optimizer.RAdam", {}, optim.RAdam, EXACT),
    ("prodigyopt.Prodigy", {"lr": 1, "d0": 1e-2}, optim.Prodigy, EXACT),
    ("schedulefree.AdamWScheduleFree", {"warmup_steps": 25}, optim.AdamWScheduleFree, EXACT),
]
SHAPES = [(64, 68), (7,)]  # the first is large enough for 8-bit state


def share_of_the_move(ours, theirs, start):
    def flat(params):
        return torch.cat([own.detach().flatten() for own in params])

    return ((flat(ours) - flat(theirs)).norm() / (flat(theirs) - flat(start)).norm()).item()
