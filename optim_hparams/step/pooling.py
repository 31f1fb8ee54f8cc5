"""Sums over all of an optimizer's parameters. They are taken on the ledger, so they stay on its device."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from ..compiler.program import Pool
from ..params.sharding import Span


class PooledSums(NamedTuple):
    """One job's share."""

    owner: int  # the same for all jobs of one optimizer
    ledger: Tensor
    rows: Tensor
    pools: Sequence[Pool]


def pool_sums(shares: Iterable[PooledSums], span: Span | None) -> None:
    """Each tensor's own sums have crossed the ranks by now."""
    by_owner = defaultdict(list)
    for share in shares:
        by_owner[share.owner].append(share)
    for own in by_owner.values():
        ledgers = [share.ledger if span is None else span.weighted(share.ledger) for share in own]
        totals = [ledger.index_select(0, share.rows).sum(0) for ledger, share in zip(ledgers, own)]
        for number in range(len(own[0].pools)):
            # Between the host and a GPU, this waits.
            terms = (total[share.pools[number].terms].to(totals[0].device) for share, total in zip(own, totals))
            whole = functools.reduce(Tensor.add, terms)
            whole = whole if span is None else span.all_reduce(whole)
            for share in own:
                column = share.ledger[:, share.pools[number].into]
                column.index_copy_(0, share.rows, whole.to(column.device).expand(len(share.rows)))
