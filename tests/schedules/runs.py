"""A small run whose gradients depend only on the step's number."""

from optim_hparams import Recipe
from tests.helpers import mlp, through_disk, train

RULES = {
    "no_decay": ["bias"],
    "rules": {"stem": {"match": "0.*", "lr_mult": 1}, "head": {"match": "4.*", "lr_mult": 2}},
}
ORDERS = ["optimizer first", "scheduler first"]


class Run:
    def __init__(self, scheduler=None, optimizer=None, overrides=(), sizes=None, **sections):
        data = {"optimizer": optimizer or {"sgd": {"lr": 0.1}}, "scheduler": scheduler, **sections}
        self.model = mlp()
        sizes = {"total_steps": 100} if sizes is None else sizes
        self.optimizer, self.scheduler = Recipe.load(data, overrides).build(self.model, **sizes)

    def train(self, steps):
        first = self.scheduler.last_epoch
        train(self.optimizer, self.model.parameters(), range(first, first + steps), self.scheduler)
        return self

    def values(self, field="lr"):
        return {group["name"]: group.get(field) for group in self.optimizer.param_groups}

    @property
    def lr(self):
        return self.optimizer.param_groups[0]["lr"]

    def save(self):
        return through_disk([part.state_dict() for part in (self.model, self.optimizer, self.scheduler)])

    def load(self, saved, order=ORDERS[0]):
        loads = list(zip((self.model, self.optimizer, self.scheduler), saved))
        for part, state in loads if order == ORDERS[0] else reversed(loads):
            part.load_state_dict(state)
        return self
