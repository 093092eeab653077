"""Runs the checks in order, and skips those that an earlier fault makes pointless."""

from collections.abc import Iterator, Sequence

from tandem.cluster.cli.doctor import machine
from tandem.cluster.cli.doctor.collectives import PREFILL_TOKENS, measure
from tandem.cluster.cli.doctor.finding import Finding, fault, ok, warning
from tandem.placement.hardware.selection import DeviceSelection, local_budgets
from tandem.placement.hardware.survey import GpuInfo, have_peer_access, survey_gpus
from tandem.placement.schema.devices import DeviceBudget
from tandem.placement.schema.options import DevicesUnavailable
from tandem.workers.distributed.collectives import CollectiveError

_ALL_REDUCES_PER_TOKEN = 128  # A 64-layer model has two in each layer.
_SLOW_TOKEN_SECONDS = 0.010  # A tensor split over two GPUs saves such a model about this much per token.


def examine(devices: Sequence[str] | None) -> Iterator[Finding]:
    """Yield the findings for these devices. The default is every GPU, or else two CPU workers."""
    selection = DeviceSelection(devices)
    try:
        gpus = [] if selection.names_cpu else survey_gpus()
    except DevicesUnavailable as error:
        remedy = "Reboot if the driver was just updated; otherwise reinstall it, until `nvidia-smi` works."
        yield fault("driver", str(error), remedy)
        return
    if gpus or selection.names_gpus:
        budgets = selection.on_gpus(gpus)
        yield from _on_gpus([gpu for gpu in gpus if gpu.uuid in {budget.uuid for budget in budgets}], budgets)
        return
    if not devices:
        yield machine.no_gpus()
    yield from machine.host(gpu_count=0)
    yield machine.cpu_kernels()
    yield from _check_collectives(local_budgets(devices or ("cpu:0", "cpu:1")), peer_access=False)


def _on_gpus(gpus: Sequence[GpuInfo], budgets: Sequence[DeviceBudget]) -> Iterator[Finding]:
    findings = [*machine.host(len(gpus)), *machine.driver()]
    for gpu in gpus:
        findings += machine.gpu(gpu, among_several=len(gpus) > 1)
    if len(gpus) > 1:
        findings.append(machine.peer_access(gpus))
    yield from findings
    if all(finding.verdict != "fault" for finding in findings):
        yield from _check_collectives(budgets, have_peer_access(gpus))


def _check_collectives(budgets: Sequence[DeviceBudget], peer_access: bool) -> Iterator[Finding]:
    """Time the collectives. If they fail with peer access, try again without it."""
    if len(budgets) < 2:
        return
    kind, names = budgets[0].kind, [budget.name for budget in budgets]
    try:
        timings = measure(budgets, peer_access)
    except CollectiveError as error:
        if peer_access:
            remedy = "Turn off ACS or the IOMMU in the firmware. Until then, NCCL_P2P_DISABLE=1 spares a slow start."
            yield warning("peer access", f"advertised, but {error}; trying without it", remedy)
            yield from _check_collectives(budgets, peer_access=False)
        else:
            cause = "NCCL_DEBUG=INFO shows why" if kind == "cuda" else "Check that loopback is up and not firewalled"
            yield fault("all-reduce", str(error), f"{cause}. One device needs no all-reduce: --device {names[0]}.")
        return
    yield ok("link", f"{timings.bytes_per_second / 1e9:.2f} GB/s from {names[0]} to {', '.join(names[1:])}")
    token_seconds = _ALL_REDUCES_PER_TOKEN * timings.decode_seconds
    text = (
        f"results are correct; {timings.decode_seconds * 1e6:,.0f} µs for one token, "
        f"{timings.prefill_seconds * 1e3:,.1f} ms for {PREFILL_TOKENS[kind]:,}"
    )
    if kind == "cuda" and token_seconds > _SLOW_TOKEN_SECONDS:
        text += f"; a 64-layer tensor split would spend {token_seconds * 1e3:.0f} ms a token on them"
        yield warning("all-reduce", text, "Compare --split-mode layer, which needs none, with `tandem bench`.")
    else:
        yield ok("all-reduce", text)
