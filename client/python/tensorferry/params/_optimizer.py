"""An optimizer whose steps are taken on the servers."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch

from .._errors import InvalidArgument
from ._launch import join
from ._trainer import SGD, AdamW, Group, Trainer


def _rule_of(kind: type, settings: dict[str, Any]) -> SGD | AdamW:
    for option in ("dampening", "amsgrad", "maximize"):
        if settings.get(option):
            raise InvalidArgument(f"servers do not support {option}: use ddp_hook instead")
    if kind not in (torch.optim.SGD, torch.optim.AdamW):
        raise InvalidArgument(f"servers run SGD and AdamW, not {kind.__name__}: use ddp_hook")
    rule = SGD if kind is torch.optim.SGD else AdamW
    return rule(*(settings[field] for field in rule._fields))


class ServerOptimizer(torch.optim.Optimizer):
    """Takes the place of `optimizer`, a fresh SGD or AdamW on a `model` that is not wrapped in DDP.

    Every trainer starts from rank 0's parameters. With `overlap`, each gradient leaves as soon as
    `backward()` has it and its parameter is replaced by the time that `step()` returns; so to clip
    or accumulate gradients, turn that off. A parameter with no gradient pushes zeros.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        trainer: Trainer | None = None,
        *,
        staleness: int = 0,
        overlap: bool = True,
        slice_bytes: int | None = None,
    ) -> None:
        self._kind = type(optimizer)
        rules = [_rule_of(self._kind, settings) for settings in optimizer.param_groups]
        if optimizer.state:
            raise InvalidArgument("this optimizer has state, which would be lost: give a fresh one")
        self._groups: dict[int, Group] | None = None
        super().__init__(optimizer.param_groups, optimizer.defaults)
        self._groups = {}
        self._keys: dict[torch.Tensor, str] = {}
        self._sent: dict[str, tuple[torch.Tensor, int]] = {}  # Each gradient, and its version.
        self.trainer = trainer or join()

        names = {parameter: name for name, parameter in model.named_parameters()}
        for index, (settings, rule) in enumerate(zip(self.param_groups, rules, strict=True)):
            keys = {
                names.get(parameter, f"group {index}, parameter {place}"): parameter
                for place, parameter in enumerate(settings["params"])
                if parameter.requires_grad
            }
            if keys:
                self._groups[index] = self.trainer.declare(
                    keys, rule, staleness=staleness, slice_bytes=slice_bytes
                )
                self._keys |= {parameter: key for key, parameter in keys.items()}
        self._pull()
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(self._send_early)
            for parameter in (self._keys if overlap else ())
        ]

    def _pull(self) -> None:
        self.trainer.pull({key: parameter for parameter, key in self._keys.items()})
        self.trainer.wait()

    def _send(self, parameters: list[torch.Tensor]) -> None:
        if not self._sent:
            for index, group in (self._groups or {}).items():
                group.tune(_rule_of(self._kind, self.param_groups[index]))
        results = {self._keys[parameter]: parameter for parameter in parameters}
        gradients = {
            k: torch.zeros_like(p) if p.grad is None else p.grad for k, p in results.items()
        }
        self.trainer.reduce(gradients, results)
        self._sent |= {key: (gradient, gradient._version) for key, gradient in gradients.items()}

    def _send_early(self, parameter: torch.Tensor) -> None:
        if self._keys[parameter] in self._sent:
            raise InvalidArgument(
                f"{self._keys[parameter]!r} has a second gradient before step(): "
                "to accumulate gradients, make the ServerOptimizer with overlap=False"
            )
        self._send([parameter])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Send the gradients that have not left yet, and wait for the new parameters."""
        with torch.enable_grad():
            loss = closure() if closure else None
        self._send([parameter for parameter, key in self._keys.items() if key not in self._sent])
        self.trainer.wait()
        sent, self._sent = self._sent, {}
        for key, (gradient, version) in sent.items():
            if gradient._version != version:
                raise InvalidArgument(
                    f"the gradient of {key!r} was changed after it had left, so this step ignored "
                    "that: to clip or scale gradients, make the ServerOptimizer with overlap=False"
                )
        return loss

    def save(self, name: str) -> None:
        """Have the servers save the parameters and optimizer state. All trainers call this."""
        self.trainer.save(name)

    def restore(self, name: str) -> None:
        """Take the servers and the model back to a checkpoint. All trainers call this."""
        self.trainer.restore(name)
        self._pull()

    def close(self) -> None:
        """Let go of the model, and leave the job. The model keeps its latest parameters."""
        for hook in self._hooks:
            hook.remove()
        self.trainer.close()

    def state_dict(self) -> dict[str, Any]:
        warnings.warn("this holds only settings; the servers' state needs save()", stacklevel=2)
        return super().state_dict()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._groups is not None:
            raise InvalidArgument("add parameter groups before the ServerOptimizer is made")
        super().add_param_group(param_group)
