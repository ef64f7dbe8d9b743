"""The collectives of tensor parallelism and the transfers of pipeline parallelism."""

import pickle
import weakref
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.logger import init_logger

from xfer._errors import Error
from xfer._future import Future
from xfer.torch._backend import group_of
from xfer.torch._compression import FLOATS
from xfer.torch._operations import NATIVE_ALL_REDUCE
from xfer.vllm._platform import compression_between_hosts

_LOG = init_logger("vllm.xfer")
_SUM = hash(dist.ReduceOp(dist.ReduceOp.SUM))
_try_to_reduce = NATIVE_ALL_REDUCE.try_to_reduce
_MIN_COMPRESSED_BYTES = 16 << 10
_TENSOR_DICT_TAG = 1 << 20

_BY_NAME: "weakref.WeakValueDictionary[str, XferCommunicator]" = weakref.WeakValueDictionary()


@torch.library.custom_op("xfer::vllm_all_reduce_", mutates_args=["tensor"])
def _all_reduce_op(tensor: torch.Tensor, name: str) -> None:
    """The all-reduce as one node of a compiled model."""
    _BY_NAME[name].all_reduce(tensor)


class XferCommunicator(DeviceCommunicatorBase):  # type: ignore[misc]
    """The calls of each token go straight to the library, and the others through torch."""

    supports_tensor_dict = True

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._group = group_of(self.device_group)
        self._comm = self._group.comm
        self._native = self._comm._native
        self._sends: list[Future[None]] = []
        hosts = len({self._comm.peer(rank).host for rank in range(self.world_size)})
        may_compress = hosts > 1 and self.unique_name.startswith("tp")
        self._compression = compression_between_hosts() if may_compress else None
        _BY_NAME[self.unique_name] = self
        if self.use_all2all:
            self.all2all_manager = AgRsAll2AllManager(self.cpu_group)
        _LOG.info(
            "The group %s uses xfer on %s%s",
            self.unique_name,
            "one host" if hosts == 1 else f"{hosts} hosts",
            f", and compresses with {self._compression.format}" if self._compression else "",
        )

    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_compiling():
            _all_reduce_op(input_, self.unique_name)
            return input_
        try:
            how = self._compression
            if how and input_.dtype in FLOATS and input_.nbytes >= _MIN_COMPRESSED_BYTES:
                self._comm.all_reduce(input_, compress=how)
            elif not _try_to_reduce(self._native, input_, _SUM):
                self._comm.all_reduce(input_)
        except Error as error:
            raise self._group.identity.translate(error) from None
        return input_

    def all_gather(self, input_: torch.Tensor, dim: int = -1) -> torch.Tensor:
        if torch.compiler.is_compiling():
            traced = torch.ops.vllm.all_gather(input_, dim, self.world_size, self.unique_name)
            return cast(torch.Tensor, traced)
        try:
            gathered = self._comm.all_gather(input_.unsqueeze(0))
        except Error as error:
            raise self._group.identity.translate(error) from None
        dim %= input_.dim()
        return torch.flatten(gathered.movedim(0, dim), dim, dim + 1)

    def reduce_scatter(self, input_: torch.Tensor, dim: int = -1) -> torch.Tensor:
        part: torch.Tensor = (
            torch.ops.vllm.reduce_scatter(input_, dim, self.world_size, self.unique_name)
            if torch.compiler.is_compiling()
            else super().reduce_scatter(input_, dim)
        )
        return part

    def send_tensor_dict(self, tensor_dict: dict[str, Any], dst: int) -> None:
        """Returns before the next stage has received, so that this one can start another batch."""
        # The model may reuse its output for that batch.
        tensors = {
            key: value.clone(memory_format=torch.contiguous_format)
            for key, value in tensor_dict.items()
            if isinstance(value, torch.Tensor)
        }
        outline = {**tensor_dict, **{key: each.to("meta") for key, each in tensors.items()}}
        header = np.frombuffer(pickle.dumps(outline), np.uint8)
        pieces: list[Any] = [np.array([header.size], np.int64), header, *tensors.values()]
        try:
            while self._sends and self._sends[0].done():
                self._sends.pop(0).wait()
            for each in pieces:
                self._sends.append(self._comm.send_async(each, dst, _TENSOR_DICT_TAG))
        except Error as error:
            raise self._group.identity.translate(error) from None

    def recv_tensor_dict(self, src: int) -> dict[str, Any]:
        def filled(room: Any) -> Any:
            self._comm.recv(room, src, _TENSOR_DICT_TAG)
            return room

        try:
            (length,) = filled(np.empty(1, np.int64))
            outline = pickle.loads(filled(np.empty(length, np.uint8)))
            return {
                key: filled(torch.empty_like(each, device="cpu"))
                if isinstance(each, torch.Tensor)
                else each
                for key, each in outline.items()
            }
        except Error as error:
            raise self._group.identity.translate(error) from None

    # As on vLLM's own platform for CPUs, experts' tokens go through its all-gather manager.
    def dispatch_router_logits(self, *arguments: Any, **keywords: Any) -> Any:
        return self.all2all_manager.dispatch_router_logits(*arguments, **keywords)

    def dispatch(self, *arguments: Any, **keywords: Any) -> Any:
        return self.all2all_manager.dispatch(*arguments, **keywords)

    def combine(self, *arguments: Any, **keywords: Any) -> Any:
        return self.all2all_manager.combine(*arguments, **keywords)
