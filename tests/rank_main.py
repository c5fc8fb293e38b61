"""One rank of the `run_ranks` fixture."""

import datetime
import os
import pickle
import sys

import torch
import torch.distributed as dist


def main(folder, rank, world_size):
    torch.set_num_threads(1)
    function, args = pickle.loads((folder / "job").read_bytes())
    dist.init_process_group(
        "gloo",
        init_method=(folder / "rendezvous").as_uri(),
        rank=rank,
        world_size=world_size,
        timeout=datetime.timedelta(seconds=200),
    )
    result = function(rank, dist.group.WORLD, *args)
    dist.barrier()
    dist.destroy_process_group()
    (folder / f"result{rank}").write_bytes(pickle.dumps(result))
    sys.stdout.flush()
    # DistributedDataParallel keeps the group alive, and a gloo thread that wakes in shutdown would abort.
    os._exit(0)
