"""A DDP script whose gradients go through parameter servers:

torchrun --nproc-per-node 4 train_digits.py
"""

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch.nn.parallel import DistributedDataParallel

from tensorferry import params

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
digits = load_digits()
images, labels = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
network = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))

model = DistributedDataParallel(network)
model.register_comm_hook(params.join(), params.ddp_hook)

optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
for _ in range(50):
    optimizer.zero_grad()
    mine = slice(rank, 1500, ranks)
    torch.nn.functional.cross_entropy(model(images[mine]), labels[mine]).backward()
    optimizer.step()
if rank == 0:
    is_right = network(images[1500:]).argmax(1) == labels[1500:]
    print(f"accuracy {is_right.float().mean():.2f}")
dist.destroy_process_group()
