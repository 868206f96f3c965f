"""Collective operations between ranks."""

import torch
from torch import Tensor, distributed


def gather_global_batch(values: Tensor, rank: int, world_size: int) -> Tensor:
    """Concatenate all ranks' ``values``, with the gradient that makes DDP's average equal one device's gradient.

    Every rank then computes the loss of the whole batch. So any loss keeps the same state on all ranks,
    and sums or selects over the same samples as on one device, without knowing about DDP.
    """
    if world_size == 1:
        return values
    values = values.contiguous()
    parts = [torch.empty_like(values) for _ in range(world_size)]
    distributed.all_gather(parts, values.detach())
    if values.requires_grad:
        parts[rank] = values.detach() + world_size * (values - values.detach())
    return torch.cat(parts)


def gather_rows(index: Tensor, columns: list[Tensor], world_size: int) -> list[Tensor]:
    """Gather all ranks' ``columns`` on the CPU, sorted by ``index`` and without duplicate rows."""
    parts = [[column.cpu() for column in (index, *columns)]] * world_size
    if world_size > 1:
        distributed.all_gather_object(parts, parts[0])
    index, *columns = (torch.cat(column) for column in zip(*parts, strict=True))
    index, order = index.sort(stable=True)
    is_first = torch.cat([torch.ones(1, dtype=torch.bool), index[1:] != index[:-1]])
    return [column[order[is_first]] for column in columns]
