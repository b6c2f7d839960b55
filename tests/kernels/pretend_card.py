"""A card that is not there, for counting what a call would ask of a real one.

Its tensors lie in the CPU's memory and claim to be on "cuda:0", so the code under test takes the
branches that it would take on a GPU. The CUDA kernels are emulated and Triton's are interpreted.
"""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from patchpca.ops.backends import cuda, triton_launch, triton_runner
from patchpca.support import torch_private

CARD, HOST = torch.device("cuda", 0), torch.device("cpu")
# These start no kernel, besides the operators that return views.
ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view"}
# The host needs their result, or its size, before it can go on.
WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2"}


@dataclass
class Work:
    launches: list = field(default_factory=list)  # of kernels, fills and copies
    waits: int = 0
    before_wait: list | None = None  # the launches before the first wait; a profile lacks them
    bytes_to_host: int = 0


class Card:
    def __init__(self):
        self.work, self.memory, self.allocating = Work(), {}, False
        self.finished = 0  # how many of the launches the host has waited for
        self.capturing = False

    def holds(self, tensor):
        with torch._C.DisableTorchFunction():
            return isinstance(tensor, Tensor) and tensor.untyped_storage()._cdata in self.memory

    def take(self, tensor):
        with torch._C.DisableTorchFunction():
            self.memory[tensor.untyped_storage()._cdata] = tensor.untyped_storage()

    @contextmanager
    def counted(self):
        self.work, self.finished = Work(), 0
        yield self.work
        self.work, self.finished = Work(), 0

    @contextmanager
    def captured(self, graph):
        """Stands for `torch.cuda.graph`, except that the launches also run."""
        with patch.multiple(self, work=graph.work, capturing=True):
            yield

    def refuse_capture(self, what):
        assert not self.capturing, f"CUDA forbids {what} while a graph is being captured"

    def wait(self):
        self.refuse_capture("waiting")
        if not self.work.waits:
            self.work.before_wait = list(self.work.launches)
        self.work.waits += 1
        self.finished = len(self.work.launches)

    def moved(self, tensor, to_card, non_blocking=False, **conversion):
        """A copy across the bus. Unless it is `non_blocking`, torch waits in either direction."""
        with _disable_current_modes():
            copy = tensor.to(**conversion, copy=True)
        self.work.launches.append("copy to the card" if to_card else "copy to the host")
        if to_card:
            self.take(copy)
        else:
            self.work.bytes_to_host += copy.nbytes
        if not non_blocking:
            self.wait()
        return copy


class Event:
    """It has passed only if the host has waited since it was recorded."""

    def __init__(self, card):
        self.card, self.place = card, len(card.work.launches)

    def query(self):
        self.card.refuse_capture("querying an event")
        return self.card.finished >= self.place

    def synchronize(self):
        self.card.wait()


class Graph:
    def __init__(self, card):
        self.card, self.work = card, Work()

    def replay(self):
        self.card.work.launches += self.work.launches


class Devices(TorchFunctionMode):
    """Answers for the card where Python asks where a tensor is, or asks to put it somewhere."""

    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_function__(self, func, types, args=(), kwargs=None):
        card, kwargs = self.card, dict(kwargs or {})
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        held = bool(args) and card.holds(args[0])
        answers = {"is_cuda": True, "is_cpu": False, "device": CARD, "get_device": 0}
        if held and name in answers:
            return answers[name]
        if name in ("to", "cpu", "cuda"):
            return self.to(held, args[0], *args[1:] or [name] * (name != "to"), **kwargs)
        if held and name in ("tolist", "numpy"):
            return func(card.moved(args[0], False))
        if "device" in kwargs and kwargs["device"] is not None:
            held, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", HOST
        elif name != "new_tensor":
            return func(*args, **kwargs)
        if name in ("tensor", "as_tensor", "new_tensor"):
            with _disable_current_modes():
                made = func(*args, **kwargs)
            return card.moved(made, True) if held else made
        with patch.object(card, "allocating", held):
            return func(*args, **kwargs)

    def to(self, held, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        to_card = held if device is None else device.type == "cuda"
        to_card = self.card.holds(args[0]) if args and isinstance(args[0], Tensor) else to_card
        conversion = {"dtype": dtype, "memory_format": layout or torch.preserve_format}
        if to_card == held:
            return tensor.to(**conversion, copy=copy)
        return self.card.moved(tensor, to_card, non_blocking, **conversion)


class Operators(TorchDispatchMode):
    """Takes each operator on the card's tensors for one launch, and puts its results there."""

    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        card, name = self.card, func.overloadpacket.__name__
        with torch._C.DisableTorchFunction():
            tensors = [it for it in tree_leaves((args, kwargs)) if isinstance(it, Tensor)]
            result = func(*args, **kwargs or {})
            if not (card.allocating or any(map(card.holds, tensors))):
                return result
            assert all(card.holds(it) or it.ndim == 0 for it in tensors), f"{name} mixes devices"
            tree_map(lambda it: isinstance(it, Tensor) and card.take(it), result)
            if not (func.is_view or name in ALLOCATIONS):
                card.work.launches.append(name)
            by_mask = name.startswith("index") and any(it.dtype == torch.bool for it in tensors)
            if name in WAITING or by_mask:
                card.wait()
        return result


@contextmanager
def pretend_card():
    """Use it inside `emulation.emulated`."""
    card, emulate, interpret = Card(), cuda._launch, triton_runner.start

    def launch_cuda(x, kernel, args):
        card.work.launches.append(kernel)
        emulate(x, kernel, args)

    def launch_triton(launch):
        card.work.launches.append(launch.kernel.__name__)
        assert all(card.holds(it) for it in launch.arguments if isinstance(it, Tensor))
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            interpret(launch)

    class Stream:
        def record_event(self):
            return Event(card)

    answers = {
        "is_available": True,
        "current_device": 0,
        "current_stream": Stream(),
        "get_sync_debug_mode": 0,
    }
    with ExitStack() as stack:
        for module, name, value in (
            *((torch.cuda, name, lambda *_, it=answer: it) for name, answer in answers.items()),
            (torch.cuda, "_lazy_init", lambda: None),
            (torch.cuda, "CUDAGraph", lambda: Graph(card)),
            (torch.cuda, "graph", card.captured),
            (torch.cuda, "is_current_stream_capturing", lambda: card.capturing),
            (torch_private, "raw_stream", lambda index: int(card.capturing)),
            (triton_launch, "_multiprocessors", lambda device: 1),
            (cuda, "_launch", launch_cuda),
            (triton_runner, "start", launch_triton),
        ):
            stack.enter_context(patch.object(module, name, value))
        stack.enter_context(Devices(card))
        stack.enter_context(Operators(card))
        yield card
