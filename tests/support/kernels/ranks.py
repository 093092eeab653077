"""The functions that each rank's process runs in the tests of the custom all-reduce."""

import multiprocessing
import random
import time
import traceback

import torch
import torch.distributed as dist

from support.kernels.emulator import EmulatedLauncher
from tandem.kernels.ops.all_reduce import cuda as all_reduce
from tandem.kernels.ops.all_reduce.cuda import HostMailboxes, PeerMailboxes
from tandem.kernels.runtime.launch import Launcher
from tandem.kernels.runtime.timing import GpuTimer
from tandem.workers.distributed import custom_all_reduce
from tandem.workers.distributed.custom_all_reduce import CustomAllReduce, StoreGroup


class Unpinned(HostMailboxes):
    """The emulator reads host memory directly, so this transport does not pin it."""

    def _pin(self, address, size):
        return address


class LostWrites(Unpinned):
    """Rank 1's writes never arrive, as with peer access that is advertised but broken."""

    def open(self, names, rank):
        self.elsewhere = torch.zeros(all_reduce.mailbox_bytes(len(names)), dtype=torch.uint8)
        addresses = super().open(names, rank)
        return [self.elsewhere.data_ptr(), *addresses[1:]] if rank == 1 else addresses


class Refused(Unpinned):
    def open(self, names, rank):
        if rank == 1:
            raise RuntimeError("no peer access")
        return super().open(names, rank)


TRANSPORTS = dict(emulated=Unpinned, lost=LostWrites, refused=Refused, host=HostMailboxes, peer=PeerMailboxes)


def run(act, folder, *arguments, ranks=2, gpu=False):
    """Run `act` in a process per rank. Return each rank's result, or its exit code if it has none."""
    context = multiprocessing.get_context("spawn" if gpu else "fork")
    results = context.SimpleQueue()
    processes = [
        context.Process(target=_rank, args=(act, f"{folder}/store", ranks, rank, gpu, arguments, results), daemon=True)
        for rank in range(ranks)
    ]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(120)
    finally:
        for process in processes:
            process.kill()
    answers = {rank: process.exitcode for rank, process in enumerate(processes)}
    while not results.empty():
        answers.update(results.get())
    return list(answers.values())


def _rank(act, path, ranks, rank, gpu, arguments, results):
    torch.set_num_threads(1)
    if not gpu:  # The emulator is slow, and three blocks show as much as all.
        custom_all_reduce._CHECKED_FLOATS = [min(count, 2052) for count in custom_all_reduce._CHECKED_FLOATS]
        custom_all_reduce._TIMED_FLOATS = 1024, 2048, 3072
    launch = Launcher(torch.device("cuda", 0)) if gpu else EmulatedLauncher()
    try:
        results.put({rank: act(launch, StoreGroup(dist.FileStore(path, -1), range(ranks), rank), *arguments)})
    except Exception:
        results.put({rank: traceback.format_exc()[-2000:]})


def add_many(launch, group, transport, sent_type):
    """Count the results that equal a sum in rank order to the bit, while random pauses desynchronise the ranks."""
    all_reducer = CustomAllReduce(launch, group, TRANSPORTS[transport](), sent_type)
    sizes, pauses, draws = random.Random(0), random.Random(group.rank), torch.Generator().manual_seed(0)
    right = 0
    for _ in range(40):
        tensors = torch.randn(group.size, sizes.choice([4, 1024, 1028, 5120]), generator=draws)
        tensors[:, :3] = torch.tensor([-0.0, 1e-45, float("inf")])
        tensors[:, 3] = sizes.choice([1 + 2**-8, 1 + 3 * 2**-8, 1e-39, 3.4e38, 7e4])  # The first two are ties.
        parts = tensors.to(sent_type).float()
        time.sleep(pauses.choice([0, 0, 0, 0.01]))
        total = all_reducer(tensors[group.rank].to(launch.device, copy=True)).cpu()
        right += total.view(torch.int32).equal(sum(parts[1:], parts[0]).view(torch.int32))
    nans = torch.full((4,), -1 if group.rank else 0, dtype=torch.int32, device=launch.device)
    assert all_reducer(nans.view(torch.float32)).isnan().all()
    all_reducer.close()
    return right


def add_in_a_graph(launch, group, transport):
    """Return the result of three chained all-reduces after each replay, and print the time that one takes."""
    all_reducer = CustomAllReduce(launch, group, TRANSPORTS[transport](), torch.bfloat16)
    tensor, graph, totals = torch.zeros(8, 5120, device=launch.device), torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        total = all_reducer(all_reducer(all_reducer(tensor + 0)))
    for step in range(5):
        tensor.fill_(step + group.rank)
        graph.replay()
        totals.append(total.unique().tolist())
    print(transport, custom_all_reduce.microseconds(group, GpuTimer(), all_reducer, tensor.zero_()), "us a sum")
    all_reducer.close()
    return totals


def abandon(launch, group, transport):
    """Rank 1 never sends its part."""
    all_reducer = CustomAllReduce(launch, group, TRANSPORTS[transport](), torch.bfloat16)
    custom_all_reduce._SERVING_SECONDS = 0.2
    if group.rank == 0:
        return all_reducer(torch.ones(8, device=launch.device)).tolist()
    if launch.device.type == "cuda":
        time.sleep(2)  # Its mailbox must outlive the other's wait.
    return "left"


class Scripted:
    """A fake timer. The custom all-reduce takes 5 microseconds on rank 0, and longer with each size on rank 1."""

    def __init__(self, rank, usual_time):
        self._ours, self._usual_time, self._calls = [5, 5, 5] if rank == 0 else [5, 8, 20], usual_time, 0

    def graphed(self, work, before):
        self._calls += 1
        return self._usual_time if self._calls % 2 else self._ours[self._calls // 2 - 1]

    def release(self):
        self._calls = 0


def choose(launch, group, names, usual_time):
    """Return the selected transport and the largest size that it is used for."""
    offered = {name: TRANSPORTS[name] for name in names}
    all_reducer = custom_all_reduce.select_transport(
        launch, group, offered, lambda tensor: tensor, Scripted(group.rank, usual_time), torch.bfloat16
    )
    return all_reducer and (type(all_reducer._mailboxes).__name__, all_reducer.max_floats)
