"""Parameter servers for PyTorch. A DDP script needs one line:

    model.register_comm_hook(params.join(), params.ddp_hook)

`ServerOptimizer` has the servers own the parameters instead, and `Trainer` pushes and pulls by key.
"""

from ._ddp import ddp_hook
from ._launch import join
from ._optimizer import ServerOptimizer
from ._server import Server
from ._trainer import SGD, AdamW, Group, Trainer

__all__ = ["SGD", "AdamW", "Group", "Server", "ServerOptimizer", "Trainer", "ddp_hook", "join"]
