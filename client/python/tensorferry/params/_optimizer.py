"""An optimizer whose steps are taken on the servers."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .._errors import InvalidArgument
from ._launch import join
from ._trainer import SGD, AdamW, Group, Trainer

_BROADCAST_BYTES = 4 << 20
_SERVED_DTYPES = torch.float32, torch.bfloat16, torch.float16


def _rule_of(kind: type, settings: dict[str, Any]) -> SGD | AdamW:
    for option in ("dampening", "amsgrad", "maximize"):
        if settings.get(option):
            raise InvalidArgument(f"servers do not support {option}: use ddp_hook instead")
    if kind not in (torch.optim.SGD, torch.optim.AdamW):
        raise InvalidArgument(f"servers run SGD and AdamW, not {kind.__name__}: use ddp_hook")
    rule = SGD if kind is torch.optim.SGD else AdamW
    return rule(*(settings[field] for field in rule._fields))._replace(lr=float(settings["lr"]))


def _batches(tensors: Mapping[str, torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
    """Flat parts of contiguous tensors, few enough at a time for any pool."""
    batch: dict[str, torch.Tensor] = {}
    for name, tensor in tensors.items():
        flat = (
            tensor.view(-1) if tensor.dtype in _SERVED_DTYPES else tensor.view(-1).view(torch.uint8)
        )
        for index, part in enumerate(flat.split(_BROADCAST_BYTES // flat.element_size())):
            batch[f"{name}, first value, part {index}"] = part
            if sum(each.nbytes for each in batch.values()) >= _BROADCAST_BYTES:
                yield batch
                batch = {}
    if batch:
        yield batch


def _broadcast(trainer: Trainer, parameters: Mapping[str, torch.Tensor]) -> None:
    """Give every trainer rank 0's values. Other dtypes travel as bytes, which float16 holds."""
    dense = {name: parameter.data.contiguous() for name, parameter in parameters.items()}
    for batch in _batches(dense):
        keys = {
            key: part.cpu().half() if part.dtype == torch.uint8 else part.cpu()
            for key, part in batch.items()
        }
        group = trainer.declare(keys, SGD(0))
        if trainer.rank:
            trainer.pull(keys)
            trainer.wait()
            for key, part in batch.items():
                part.copy_(keys[key])
        group.forget()
    for name, parameter in parameters.items():
        if not parameter.is_contiguous():
            parameter.data.copy_(dense[name])


def _too_late(what: str) -> InvalidArgument:
    return InvalidArgument(
        f"{what}, but backward() had already sent the step to the servers: "
        "make the ServerOptimizer with overlap=False"
    )


class ServerOptimizer(torch.optim.Optimizer):
    """Takes the place of `optimizer`, a fresh SGD or AdamW on a `model` that is not wrapped in DDP.

    Every trainer starts from rank 0's parameters. A parameter with no gradient pushes zeros.

    With `overlap`, each gradient leaves as soon as `backward()` has it, so `backward()` itself
    commits the step. That rules out skipping steps, and clipping, scaling or accumulating.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        trainer: Trainer | None = None,
        *,
        staleness: int = 0,
        overlap: bool = False,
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
        self._sent_rules: dict[int, SGD | AdamW] = {}
        self._versions: dict[torch.Tensor, int] = {}  # Of the parameters, as they were pulled.
        self._step_supports_amp_scaling = overlap  # GradScaler then shows itself to step().
        self.trainer = trainer or join()

        names = {parameter: name for name, parameter in model.named_parameters()}
        listed = [parameter for settings in self.param_groups for parameter in settings["params"]]
        self._frozen = {
            p: names.get(p, f"parameter {place}")
            for place, p in enumerate(listed)
            if not p.requires_grad
        }
        if self.trainer.world_size > 1:
            stepped = set(listed).difference(self._frozen)
            others = {name: p for p, name in (names | self._frozen).items() if p not in stepped}
            _broadcast(self.trainer, others)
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
        self._await_parameters()

    def _await_parameters(self) -> None:
        self.trainer.wait()
        self._sent = {}
        self._versions = {parameter: parameter._version for parameter in self._keys}

    def _rules(self) -> dict[int, SGD | AdamW]:
        return {i: _rule_of(self._kind, self.param_groups[i]) for i in self._groups or ()}

    def _check_parameters(self) -> None:
        for parameter, version in self._versions.items():
            if parameter._version != version:
                raise InvalidArgument(
                    f"{self._keys[parameter]!r} was changed here, which a step would undo: load "
                    "weights before the ServerOptimizer is made, or call its restore()"
                )
        for parameter, name in self._frozen.items():
            if parameter.requires_grad and parameter.grad is not None:
                raise InvalidArgument(
                    f"{name!r} has a gradient, but was frozen when the ServerOptimizer was made: "
                    "make a new one"
                )

    def _send(self, parameters: list[torch.Tensor]) -> None:
        if not self._sent:
            self._check_parameters()
            self._sent_rules = self._rules()
            for index, group in (self._groups or {}).items():
                group.tune(self._sent_rules[index])
        results = {self._keys[parameter]: parameter for parameter in parameters}
        gradients = {
            k: torch.zeros_like(p) if p.grad is None else p.grad for k, p in results.items()
        }
        self.trainer.reduce(gradients, results)
        self._sent |= {key: (gradient, gradient._version) for key, gradient in gradients.items()}

    def _send_early(self, parameter: torch.Tensor) -> None:
        if self._keys[parameter] in self._sent:
            raise _too_late(f"{self._keys[parameter]!r} has a second gradient before step()")
        self._send([parameter])

    def _late_change(self) -> str | None:
        """What has happened since backward() that the step should have followed."""
        if vars(self).pop("found_inf", None) is not None:
            return "a GradScaler is in use"
        if not self._sent:
            return None
        for parameter, key in self._keys.items():
            if key in self._sent:
                gradient, version = self._sent[key]
                if parameter.grad is not gradient or gradient._version != version:
                    return f"the gradient of {key!r} was changed"
        return None if self._rules() == self._sent_rules else "the settings were changed"

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Send the gradients that have not left yet, and wait for the new parameters."""
        with torch.enable_grad():
            loss = closure() if closure else None
        change = self._late_change()
        if self._sent:  # Otherwise _send() checks, before anything has left.
            self._check_parameters()
        self._send([parameter for parameter, key in self._keys.items() if key not in self._sent])
        self._await_parameters()
        if change:
            raise _too_late(change)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._sent:
            raise _too_late("zero_grad() came before step()")
        super().zero_grad(set_to_none)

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
