"""Run as a script. It forks after the imports, which take most of the time."""

import datetime
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator

from optim_hparams import Recipe
from tests.integrations import test_lightning, test_transformers
from tests.integrations.reference import INPUTS, RECIPE, by_torch, network

# The length is in samples, so a batch size that left out the other process would show.
IN_SAMPLES = {**RECIPE, "scheduler": {"cosine_decay": {"t_max": "64sp"}}}


def a_prepared_scheduler_steps_once_for_each_update():
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), network()
    assert accelerator.num_processes == 2
    built = Recipe({"sgd": {"lr": 0.1}}, scheduler="linear_decay").build(model, 8)
    model, optimizer, scheduler = accelerator.prepare(model, *built)
    lrs = []
    for _ in range(6):
        with accelerator.accumulate(model):
            accelerator.backward(model(INPUTS).sum())
            lrs += scheduler.get_last_lr() * accelerator.sync_gradients
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
    assert lrs == pytest.approx([0.1, 0.0875, 0.075])
    scheduler.step(), scheduler.step()  # as after skipped steps, or to fast-forward
    assert scheduler.get_last_lr() == pytest.approx([0.0375])


def main(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # the trainers want them set; a file is used
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2, timeout=timeout)
    a_prepared_scheduler_steps_once_for_each_update()

    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "save_strategy": "epoch"}
    for checkpoint in (None, str(folder / "checkpoint-4")):
        trainer = test_transformers.trainer_for(folder, IN_SAMPLES, sizes)
        assert trainer.args.world_size == 2
        trainer.train(resume_from_checkpoint=checkpoint)
        test_transformers.assert_as_torch(trainer)
        dist.barrier()

    module = test_lightning.Module(IN_SAMPLES)
    trainer = test_lightning.trainer_for(folder, devices=2, strategy="ddp", accumulate_grad_batches=2)
    trainer.fit(module, test_lightning.loader(2))
    torch.testing.assert_close(module.layers.state_dict(), by_torch()[0])

    frozen = {**RECIPE, "param_groups": {"rules": {"first": {"match": "layers.0.*", "freeze": True}}}}
    trainer = test_transformers.trainer_for(folder, frozen, {"per_device_train_batch_size": 4})
    trainer.train()
    module = test_lightning.Module(frozen)
    strategy = "ddp_find_unused_parameters_true"
    test_lightning.trainer_for(folder, devices=2, strategy=strategy).fit(module, test_lightning.loader(4))
    torch.testing.assert_close(module.state_dict(), trainer.model.state_dict())
    assert torch.equal(module.layers[0].weight, network()[0].weight)
    assert not torch.equal(module.layers[2].weight, network()[2].weight)

    (folder / f"passed.{rank}").touch()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (Path(sys.argv[1]),), nprocs=2, start_method="fork")
