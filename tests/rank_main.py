"""One rank of the `run_ranks` fixture."""

import datetime
import os
import pickle
import sys
from pathlib import Path

import torch.distributed as dist

folder, rank, world_size = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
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
# DistributedDataParallel keeps the group alive, and a gloo thread that wakes in shutdown aborts the process.
os._exit(0)
