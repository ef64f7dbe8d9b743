"""Makes the traces of whole jobs, in which each step is some work and then an all-reduce."""

from traces import OTHER_STREAM, STREAM, TraceCase, span

TRANSFER = 100
LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
OPERATORS = ("aten::linear", "aten::gelu", "aten::layer_norm", "aten::sum")


def usual_work(loader=50, operator=200, batch=8, outside=50):
    """900 us by default, as (category, name, length, batch). A gap has no category."""
    work = [("user_annotation", LOADER, loader, None)]
    work += [("cpu_op", name, operator, batch) for name in OPERATORS]
    return [*work, (None, None, outside, None)]


def length_of(work):
    return sum(length for _, _, length, _ in work)


def on_cpu(work, start, end):
    """The events of a step that ends at `end`."""
    events = []
    for category, name, length, batch in work:
        if category:
            shapes = {"Input__Dims": [[batch, 64]]} if batch else {}
            events.append(span(category, name, start, length, **shapes))
        start += length
    return [*events, span("user_annotation", "gloo:all_reduce", start, end - start, (1, 9))]


def on_gpu(work, start, end):
    """The host launches each operator's kernel at once, and so is soon far ahead of the device."""
    events, host, device = [], start, start
    for category, name, length, batch in work:
        if category == "cpu_op":
            number = len(events) + 100 * start + 1
            shapes = {"Input__Dims": [[batch, 64]]} if batch else {}
            events.append(span(category, name, host, 1, External__id=number, **shapes))
            events.append(span("kernel", "k", device, length, STREAM, External__id=number))
            host += 1
        else:
            events += [span(category, name, device, length)] if category else []
            host = device + length
        device += length
    return [*events, span("kernel", "ncclDevKernel_AllReduce", device, end - device, OTHER_STREAM)]


def on_ascend(work, start, end):
    *events, call = on_cpu(work, start, end)
    events = [each | {"cat": "cpu_op"} for each in events]
    kernels = [each for each in events if each["name"].startswith("aten::")]
    for each in kernels:
        number = int(each["ts"])
        link = {"cat": "async_npu", "name": "flow", "id": number, "ts": each["ts"]}
        events.append(span("", "aclnn", each["ts"], each["dur"], (20, 2), Task__Type="AI_CORE"))
        events += [link | {"ph": "s", "pid": 1, "tid": 1}, link | {"ph": "f", "pid": 20, "tid": 2}]
    name = f"hcom_allReduce__7_{start}_1"  # Any number that grows will do.
    return [*events, span("", name, call["ts"], call["dur"], (21, 0), count=8, data_type="FP32")]


class JobCase(TraceCase):
    def write_rank(self, folder, rank, events, ranks=4, **heading):
        heading["distributedInfo"] = {"rank": rank, "world_size": ranks}
        self.write(f"{folder}/rank{rank}.json", heading | {"traceEvents": events})

    def write_job(self, work_of, folder="job", ranks=4, steps=6, style=on_cpu, **options):
        """`work_of(rank, step)` gives the work, or None for the usual. Each clock is its own."""
        transfer, start = options.get("transfer", TRANSFER), 0
        events = [[] for _ in range(ranks)]
        for step in range(steps):
            works = [work_of(rank, step) or usual_work() for rank in range(ranks)]
            end = start + max(map(length_of, works)) + transfer
            for own, work in zip(events, works, strict=True):
                own.extend(style(work, start, end))
                if options.get("marks_steps", True):
                    own.append(
                        span("user_annotation", f"ProfilerStep#{step + 3}", start, end - start)
                    )
            start = end
        for rank, own in enumerate(events):
            self.write_rank(folder, rank, own, ranks, baseTimeNanoseconds=10**18 + 7777_000 * rank)

    def causes(self, *flags, folder="job"):
        self.last = self.report("analyze", folder, *flags)
        return [(c["cause"], c["ranks"], c["name"], c["cost_us"]) for c in self.last["causes"]]


def only(rank, work):
    return lambda each, _: work if each == rank else None


def xfer_call(name, number, start, end, **facts):
    facts = {"group": "g", "seq": number, "bytes": 1000, "format": "fp32"} | facts
    return span("xfer", name, start, end - start, algorithm="tree", transport="tcp", **facts)


def xfer_group(rank, size=4, group="g"):
    return {"ph": "M", "name": "xfer_group", "args": {"group": group, "rank": rank, "size": size}}
