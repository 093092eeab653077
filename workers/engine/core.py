"""The engine loop: receive requests, launch steps on every rank, and send the outputs to the front end."""

import contextlib
import functools
import select
from collections import deque
from typing import NoReturn

from msgspec.structs import replace

from tandem.placement.schema.plan import Plan
from tandem.workers.device.heartbeat import HEARTBEAT
from tandem.workers.distributed.channel import Channel, ChannelServer, Role, encode
from tandem.workers.engine.disk_sync import DiskSync
from tandem.workers.engine.grammar import GrammarCompiler
from tandem.workers.engine.logits_processors import LogitsProcessors, process_logits
from tandem.workers.engine.pause_timer import PauseTimer
from tandem.workers.engine.scheduler import ScheduledStep, Scheduler
from tandem.workers.kv_cache.manager import KVCacheManager
from tandem.workers.protocol.images import ImageStore, images_error
from tandem.workers.protocol.messages import Cancel, GrammarVocab, Request, RequestOutput, SaveCache
from tandem.workers.protocol.step import Resume, Step
from tandem.workers.runner.model_runner import MaskLogits, ModelRunner
from tandem.workers.runner.transfers import Download
from tandem.workers.speculative.speculator import Speculator

# An earlier tier does not read while it waits for the last tier, so the steps sent ahead must fit its socket buffer.
_MAX_BYTES_AHEAD = 1 << 16


class EngineCore:
    """Runs on the leader, which is the first rank of the last tier. `ranks` has the other ranks' channels, in order."""

    def __init__(
        self, plan: Plan, runner: ModelRunner, speculator: Speculator, server: ChannelServer, ranks: list[Channel]
    ) -> None:
        self._plan, self._runner, self._speculator, self._server = plan, runner, speculator, server
        self._earlier_tiers, self._own_tier = ranks[: plan.leader], ranks[plan.leader :]
        kv_cache = KVCacheManager(plan.engine_config, plan.ctx_size, runner.host_cache.on_disk)
        self._disk = DiskSync(plan, kv_cache.offloader, runner, speculator, ranks)
        self._save: SaveCache | None = None
        # Each prefill step copies the host experts that it uses, but the parts of one step share those copies.
        cuts = bool(plan.host_expert_layers) and runner.runs_cuts
        self._scheduler = Scheduler(plan.engine_config, kv_cache, speculator, len(plan.tiers), cuts)
        self._grammars, self._penalise = GrammarCompiler(runner.vocabulary_size), runner.penalise
        self._pause_timer = PauseTimer(plan.engine_config.decode_share, runner.device)
        self._front_end: Channel | None = None
        self._image_store = ImageStore()
        self._unsent: list[RequestOutput] | None = None
        speculator.before_waiting = self._flush_outputs
        self._poller = select.poll()
        self._poller.register(server, select.POLLIN)
        for channel in ranks:
            self._poller.register(channel, select.POLLIN)

    def run(self) -> NoReturn:
        """Serve requests until an exception, such as the loss of another rank, ends the loop."""
        if self._earlier_tiers:
            self._run_pipeline()
        self._run_single_tier()

    def _run_single_tier(self) -> NoReturn:
        """Keep up to two steps in flight, so that the GPU runs the second while the host processes the first."""
        in_flight: deque[tuple[ScheduledStep, Download]] = deque()
        while True:
            if not in_flight:
                self._use_disk()
            self._poll(block=self._scheduler.idle and not in_flight)
            scheduled = self._scheduler.schedule()
            self._flush_outputs()
            masked = bool(scheduled and scheduled.step.masked)  # The next step's masks depend on this one's tokens.
            if scheduled:
                while in_flight and scheduled.step.pausable:  # The decode steps inside it start from these results.
                    self._finish_step(*in_flight.popleft())
                in_flight.append((scheduled, self._launch(scheduled)))
            must_wait = masked or not scheduled or len(in_flight) == 2
            while in_flight and (must_wait or in_flight[0][1].done()):
                oldest, download = in_flight.popleft()
                self._flush_outputs()
                self._unsent = self._scheduler.update_from_output(oldest, *download.wait())
                if oldest.step.prefill:  # A first token does not wait for the drafter to take the prompt.
                    self._flush_outputs()
                must_wait = masked
            # If the device is waiting for the next step, the outputs are held until its drafts have been requested.
            if in_flight or self._scheduler.idle:
                self._flush_outputs()

    def _run_pipeline(self) -> NoReturn:
        """Keep a step in flight for each tier. Earlier tiers get a step at once, and this tier runs it in its turn."""
        in_flight: deque[tuple[ScheduledStep, int]] = deque()  # The number is the size of the step's message.

        def finish_oldest() -> None:
            oldest, _ = in_flight.popleft()
            self._finish_step(oldest, self._launch(oldest))

        while True:
            if not in_flight:
                self._use_disk()
            self._poll(block=self._scheduler.idle and not in_flight)
            while len(in_flight) < len(self._plan.tiers) and (scheduled := self._scheduler.schedule()):
                message = encode(scheduled.step)
                while in_flight and sum(n for _, n in in_flight) - in_flight[0][1] + len(message) > _MAX_BYTES_AHEAD:
                    finish_oldest()
                for channel in self._earlier_tiers:
                    channel.send_encoded(message)
                in_flight.append((scheduled, len(message)))
            if in_flight:
                finish_oldest()

    def _launch(self, scheduled: ScheduledStep) -> Download:
        """Launch a step on the ranks of the last tier."""
        step, processors = scheduled.step, (each.processors if each else None for each in scheduled.sequences)
        mask_logits = functools.partial(process_logits, step, processors, self._penalise) if step.masked else None
        if step.pausable:
            # The drafter sees this step after the decode steps inside it, so its updates go first, as a step.
            self._launch_on_tier(replace(step, spans=[], pausable=False, reads=[]))
            step = Step(True, step.spans, logprobs=step.logprobs, masked=step.masked, pausable=True, reads=step.reads)
            self._pause_timer.start()
        download = self._launch_on_tier(step, mask_logits)
        if step.pausable:
            self._scheduler.end_pause()
        assert download
        return download

    def _launch_on_tier(self, step: Step, mask_logits: MaskLogits | None = None) -> Download | None:
        HEARTBEAT.beats += 1
        for channel in self._own_tier:
            channel.send(step)
        download = self._runner.launch(step, mask_logits, self._pause)
        self._speculator.on_step(step, self._runner.target_states)
        return download

    def _pause(self) -> None:
        """Run a decode step between two sublayers of a prefill, if one is due."""
        if self._pause_timer.is_due():
            with self._pause_timer.paused():
                self._poll(block=False)
                if scheduled := self._scheduler.schedule():
                    self._finish_step(scheduled, self._launch(scheduled))
        for channel in self._own_tier:
            channel.send(Resume())

    def _finish_step(self, scheduled: ScheduledStep, download: Download) -> None:
        self._send_outputs(self._scheduler.update_from_output(scheduled, *download.wait()))

    def _use_disk(self) -> None:
        """Read what an admission waits for, and save the prefix cache if asked to. No step may be in flight."""
        self._disk.read()
        if save := self._save:
            self._save = None
            self._disk.save(save.seconds)
            self._drop_front_end()

    def _poll(self, block: bool) -> None:
        """Handle new connections and messages from the front end."""
        if block and not self._poller.poll(0):
            self._speculator.on_idle()
        with HEARTBEAT.waiting:
            events = self._poller.poll(None if block else 0)
        if not events:
            return
        readable = {descriptor for descriptor, _ in events}
        # The other ranks send nothing unasked, so a readable channel is a closed one.
        if any(channel.fileno() in readable for channel in self._own_tier + self._earlier_tiers):
            raise ConnectionError("another shard has stopped")
        if self._server.fileno() in readable:
            self._on_connect(*self._server.accept())
        if self._front_end and self._front_end.fileno() in readable:
            self._receive_requests()

    def _on_connect(self, role: Role, channel: Channel) -> None:
        if role == "front":
            self._drop_front_end()
            self._front_end, self._image_store = channel, ImageStore()
            self._poller.register(channel, select.POLLIN)
        else:
            self._speculator.connect(channel)

    def _receive_requests(self) -> None:
        self._flush_outputs()
        rejected = []
        try:
            while self._front_end and self._front_end.ready():
                with HEARTBEAT.waiting:
                    message = self._front_end.receive(Request | Cancel | GrammarVocab | SaveCache)
                if isinstance(message, Request) and message.images:
                    message = replace(message, images=self._image_store.received(message.images))
                if isinstance(message, Cancel):
                    self._scheduler.cancel(message.id)
                elif isinstance(message, SaveCache):
                    self._scheduler.cancel()
                    self._save = message
                elif isinstance(message, GrammarVocab):
                    self._grammars.set_vocab(message)
                elif error := self._validate(message) or self._grammars.validate(message):
                    rejected.append(RequestOutput(message.id, [], finish="error", error=error))
                else:
                    self._scheduler.add(message, LogitsProcessors.for_request(message, self._grammars))
        except (EOFError, OSError):
            self._drop_front_end()
        self._send_outputs(rejected)

    def _validate(self, request: Request) -> str | None:
        """Return an error message for a request that would crash the engine. The front end checks these too."""
        if not request.prompt or request.max_tokens <= len(request.output_tokens):
            return "a request needs a prompt and room for at least one token"
        if len(request.prompt) + request.max_tokens > self._plan.max_model_len:
            return f"the prompt and its completion may be {self._plan.max_model_len} tokens at most"
        tokens = request.prompt + request.output_tokens
        if min(tokens) < 0 or max(tokens) >= self._runner.vocabulary_size:
            return f"token ids run from 0 to {self._runner.vocabulary_size - 1}"
        return images_error(request.images, len(request.prompt), self._plan.engine_config.vision)

    def _flush_outputs(self) -> None:
        if self._unsent is not None:
            self._send_outputs([])

    def _send_outputs(self, outputs: list[RequestOutput]) -> None:
        outputs, self._unsent = [*(self._unsent or ()), *outputs], None
        if self._front_end:
            with contextlib.suppress(OSError), HEARTBEAT.waiting:  # The next poll notices a closed channel.
                self._front_end.send(self._scheduler.with_stats(outputs))

    def _drop_front_end(self) -> None:
        """Abort all requests and close the front end's channel."""
        self._scheduler.cancel()
        if self._front_end:
            self._poller.unregister(self._front_end)
            self._front_end.close()
        self._front_end = self._unsent = None
