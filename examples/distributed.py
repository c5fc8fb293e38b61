"""One data set spread over several processes or machines, each holding only its own rows.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py

Each process uses a GPU of its own if there are enough, and the CPU otherwise.
"""

import os

import torch
import torch.distributed as dist

import torchid

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
if on_gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpus else "gloo")
group, rank = dist.group.WORLD, dist.get_rank()

# A real job would read this rank's file. These are different numbers of points on one saddle.
u, v = torch.rand(2, 2000 + 500 * rank, generator=torch.Generator().manual_seed(rank)) * 2 - 1
shard = torch.stack([u, v, u * v], 1).to(device)

neighbors = torchid.knn(shard, k=5, process_group=group)
twonn = torchid.TwoNN().fit(shard, process_group=group)
surface = torchid.ElasticMap(shape=(8, 8)).fit(shard, process_group=group)

if rank == 0:
    elsewhere = (neighbors.indices >= len(shard)).float().mean()
    print(f"{int(twonn.n_points_)} points have dimension {twonn.dimension_:.2f}")
    print(f"{elsewhere:.0%} of rank 0's neighbours are held by other ranks")
    print(f"the map's energy is {surface.energy_:.4f}")
del group  # so that its threads end before the interpreter does
dist.destroy_process_group()
