"""Move tensors between processes and hosts, through a broker on each host.

    with tensorferry.local_broker(), tensorferry.connect() as client:
        client.sender("queue/batches").send({"x": array, "step": 1})
        with client.receiver("queue/batches").recv(timeout=5) as message:
            batch = message.numpy()

Every `timeout` is in seconds: None waits for ever, and 0 tries once. Running out of time raises
TimeoutError, and any other failure of the transport raises `Error`. Importing this imports neither
NumPy nor torch; what needs torch is in `tensorferry.torch`.
"""

from . import _errors, _native, _structure, _tensors
from ._broker import LocalBroker, local_broker
from ._channels import Receiver, Sender, Ticket, wait
from ._client import Client, connect
from ._errors import EndOfQueue, Error, InvalidArgument
from ._messages import Draft, Message
from ._tensors import Shard, TensorInfo

_native.configure(
    _errors.make_error,
    _tensors.EXPORTERS,
    _tensors.TORCH_TABLES,
    _tensors.DTYPES,
    _tensors.DEVICES,
    _tensors.choose_stream,
    _structure.BARE_NAME,
    _structure.BARE,
)

__version__: str = _native.VERSION

__all__ = [
    "Client",
    "Draft",
    "EndOfQueue",
    "Error",
    "InvalidArgument",
    "LocalBroker",
    "Message",
    "Receiver",
    "Sender",
    "Shard",
    "TensorInfo",
    "Ticket",
    "connect",
    "local_broker",
    "wait",
]
