"""Times PyTorch as `xfer-bench-device kernels 256M` and `copies 256M` time xfer."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

COUNT = 256 << 20
GROUP = 128


def show(what: str, size: int, work: Callable[[], object], batch: int = 10) -> None:
    times = []
    for _ in range(8):
        start = time.perf_counter()
        for _ in range(batch):
            work()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / batch)
    seconds = statistics.median(times[1:])
    print(f"{what:<44} {seconds * 1e6:9.1f} us {size / seconds / 1e9:8.1f} GB/s", flush=True)


def dequantize_and_add(codes: list[Tensor], scales: list[Tensor], dtype: torch.dtype) -> Tensor:
    total = codes[0] * scales[0]
    for each, scale in zip(codes[1:], scales[1:], strict=True):
        total = total.addcmul_(each, scale)
    return total.to(dtype)


def time_sums(terms: int, dtype: torch.dtype) -> None:
    shape = (COUNT // GROUP, GROUP)
    codes = [torch.randint(-127, 128, shape, dtype=torch.int8, device="cuda") for _ in range(terms)]
    scales = [torch.rand(shape[0], 1, device="cuda") for _ in range(terms)]
    size = terms * (codes[0].nbytes + scales[0].nbytes) + COUNT * dtype.itemsize
    what = f"sum of {terms} int8 to {str(dtype).removeprefix('torch.')}"
    show(f"{what}, eager", size, lambda: dequantize_and_add(codes, scales, dtype))
    compiled = torch.compile(dequantize_and_add, dynamic=False)
    show(f"{what}, torch.compile", size, lambda: compiled(codes, scales, dtype))


def main() -> None:
    print(f"# PyTorch {torch.__version__} on {torch.cuda.get_device_name()}")
    floats, copy = torch.randn(COUNT, device="cuda"), torch.empty(COUNT, device="cuda")
    show("device-to-device copy", 2 * floats.nbytes, lambda: copy.copy_(floats))
    for terms in (2, 8):
        for dtype in (torch.float32, torch.bfloat16):
            time_sums(terms, dtype)
    host = torch.ones(COUNT, dtype=torch.uint8).pin_memory()
    device = host.cuda()
    show("h2d by cudaMemcpyAsync, pinned", COUNT, lambda: device.copy_(host, non_blocking=True), 1)
    show("d2h by cudaMemcpyAsync, pinned", COUNT, lambda: host.copy_(device, non_blocking=True), 1)


if __name__ == "__main__":
    main()
