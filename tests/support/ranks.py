"""What each rank does in the tests of the low-latency all-reduce, in a process of its own."""

import multiprocessing
import random
import time
import traceback

import torch
import torch.distributed as dist

from support.emulator import EmulatedLauncher
from tandem.kernels.ops.all_reduce import cuda as all_reduce
from tandem.kernels.ops.all_reduce.cuda import HostMailboxes, PeerMailboxes
from tandem.kernels.runtime.launch import Launcher
from tandem.kernels.runtime.timing import GpuTimer
from tandem.workers.distributed import custom_all_reduce as small_sums
from tandem.workers.distributed.custom_all_reduce import CustomAllReduce, StoreGroup


class Unpinned(HostMailboxes):
    """The emulator reads host memory as it is."""

    def _pin(self, address, size):
        return address


class Deaf(Unpinned):
    """As peer access that is advertised but broken: what rank 1 writes never arrives."""

    def open(self, names, rank):
        self.elsewhere = torch.zeros(all_reduce.mailbox_bytes(len(names)), dtype=torch.uint8)
        addresses = super().open(names, rank)
        return [self.elsewhere.data_ptr(), *addresses[1:]] if rank == 1 else addresses


class Refused(Unpinned):
    def open(self, names, rank):
        if rank == 1:
            raise RuntimeError("no peer access")
        return super().open(names, rank)


TRANSPORTS = dict(emulated=Unpinned, deaf=Deaf, refused=Refused, host=HostMailboxes, peer=PeerMailboxes)


def run(act, folder, *arguments, ranks=2, gpu=False):
    """Each rank's result, or else its exit code."""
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
        small_sums._CHECKED_FLOATS = [min(count, 2052) for count in small_sums._CHECKED_FLOATS]
        small_sums._TIMED_FLOATS = 1024, 2048, 3072
    launch = Launcher(torch.device("cuda", 0)) if gpu else EmulatedLauncher()
    try:
        results.put({rank: act(launch, StoreGroup(dist.FileStore(path, -1), range(ranks), rank), *arguments)})
    except Exception:
        results.put({rank: traceback.format_exc()[-2000:]})


def add_many(launch, council, transport):
    """How many of the sums have exactly the bits of a sum in rank order. The ranks keep falling behind each other."""
    sums = CustomAllReduce(launch, council, TRANSPORTS[transport]())
    sizes, pauses, draws = random.Random(0), random.Random(council.seat), torch.Generator().manual_seed(0)
    right = 0
    for _ in range(40):
        terms = torch.randn(council.size, sizes.choice([4, 1024, 1028, 5120]), generator=draws)
        terms[:, :3] = torch.tensor([-0.0, 1e-45, float("inf")])
        time.sleep(pauses.choice([0, 0, 0, 0.01]))
        total = sums(terms[council.seat].to(launch.device, copy=True)).cpu()
        right += total.view(torch.int32).equal(sum(terms[1:], terms[0]).view(torch.int32))
    sums.close()
    return right


def add_in_a_graph(launch, council, transport):
    """The last of a chain of sums, after each replay; and the microseconds that one takes."""
    sums = CustomAllReduce(launch, council, TRANSPORTS[transport]())
    term, graph, totals = torch.zeros(8, 5120, device=launch.device), torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        total = sums(sums(sums(term + 0)))
    for step in range(5):
        term.fill_(step + council.seat)
        graph.replay()
        totals.append(total.unique().tolist())
    print(transport, small_sums.microseconds(council, GpuTimer(), sums, term.zero_()), "us a sum")
    sums.close()
    return totals


def abandon(launch, council, transport):
    """Rank 1 never sends its part."""
    sums = CustomAllReduce(launch, council, TRANSPORTS[transport]())
    small_sums._SERVING_SECONDS = 0.2
    if council.seat == 0:
        return sums(torch.ones(8, device=launch.device)).tolist()
    if launch.device.type == "cuda":
        time.sleep(2)  # Its mailbox must outlive the other's wait.
    return "left"


class Scripted:
    """Ours takes 5 microseconds on rank 0. On rank 1, it takes longer with each size."""

    def __init__(self, rank, usual_time):
        self._ours, self._usual_time, self._calls = [5, 5, 5] if rank == 0 else [5, 8, 20], usual_time, 0

    def graphed(self, work, before):
        self._calls += 1
        return self._usual_time if self._calls % 2 else self._ours[self._calls // 2 - 1]

    def release(self):
        self._calls = 0


def choose(launch, council, names, usual_time):
    """The transport and the largest size that it takes."""
    offered = {name: TRANSPORTS[name] for name in names}
    sums = small_sums.choose(launch, council, offered, lambda term: term, Scripted(council.seat, usual_time))
    return sums and (type(sums._mailboxes).__name__, sums.most_floats)
