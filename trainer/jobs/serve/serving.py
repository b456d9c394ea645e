"""Answering chats until there are none, or the slot is wanted.

One slot holds the job's model and, once it is asked for, the one that the job started from. If both do not fit, they
take turns. No chat's text goes into the log.
"""

import logging
import os
import time

import torch

from tuneyard.core.chats import Abandon, Ask, Begun, Refused
from tuneyard.core.errors import ErrorCode, RunError, Work
from tuneyard.core.launch.watchdog import note_work
from tuneyard.core.runs import Phase, RunRequest
from tuneyard.core.spec import ServeSpec

from ...export.writing import release_memory, weights_folder
from ...generation.generator import free_bytes, most_at_once
from ...generation.streams import Stream
from ...modeling.source import resolve_source
from ...runtime.failures import describe_failure, doing, shortage_behind
from ...runtime.gpus import open_gpu
from ...runtime.reporting import Reporter
from ...runtime.stopping import StopRequested, StopSignal
from .line import Line
from .served import RefusedError, ServedModel

log = logging.getLogger(__name__)

_MOST_AT_ONCE = 16
_POLL_SECONDS = 0.1
# A second model is loaded beside the first if this many times the first one's weights are free.
_ROOM_FOR_ANOTHER = 1.5


class Server:
    def __init__(self, request: RunRequest, line: Line, reporter: Reporter) -> None:
        self._request, self._line, self._reporter = request, line, reporter
        self._device = torch.device("cpu")
        self._models: dict[bool, ServedModel] = {}  # By whether it is the base.
        self._is_chat = False
        self._waiting: dict[str, Ask] = {}
        self._answering: dict[str, tuple[Ask, Stream]] = {}
        self._phase: Phase | None = None
        self._stop = StopSignal()
        self._begun = 0

    def run(self) -> None:
        self._enter(Phase.LOADING)
        if self._request.device == "cuda":
            self._device = open_gpu(int(os.environ["LOCAL_RANK"]))
        self._load(of_base=False)
        self._is_chat = self._models[False].is_chat
        idle_seconds, used_at = self._request.spec_as(ServeSpec).idle_seconds, time.monotonic()
        with self._stop:
            while time.monotonic() - used_at < idle_seconds:
                self._listen(0 if self._waiting or self._answering else _POLL_SECONDS)
                if self._stop.received and not self._answering:  # The worker cuts off those that take too long.
                    raise StopRequested
                if not self._waiting and not self._answering:
                    self._enter(Phase.WAITING)
                    continue
                self._admit()
                self._advance()
                used_at = time.monotonic()
        log.info("No chat has come for %g s. There were %d in all.", idle_seconds, self._begun)

    def _enter(self, phase: Phase) -> None:
        if phase is not self._phase:
            self._reporter.advance(phase)
        self._phase = phase

    def _listen(self, seconds: float = 0) -> None:
        note_work()
        for order in self._line.receive(seconds):
            if not isinstance(order, Abandon):
                self._waiting[order.id] = order
            elif self._waiting.pop(order.id, None) is None and order.id in self._answering:
                self._answering[order.id][1].is_over = True

    def _admit(self) -> None:
        """In the order of their coming, so that one for the other model is not put off for ever."""
        for ask in list(self._waiting.values()):
            if self._stop.received or (self._answering and not self._has_room_for(ask)):
                return
            del self._waiting[ask.id]
            try:
                served = self._models.get(ask.of_base) or self._load_for(ask)
                stream = served.stream(ask, self._line.send)
            except RefusedError as error:
                self._line.send(error.reply)
                continue
            served.streams.add(stream)
            self._answering[ask.id] = ask, stream
            self._begun += 1
            self._line.send(Begun(id=ask.id))

    def _has_room_for(self, ask: Ask) -> bool:
        if ask.of_base not in self._models:
            return False
        longest = max(len(stream.request.prompt) + len(stream.tokens) for _, stream in self._answering.values())
        fitting = most_at_once(self._models[ask.of_base].model, longest, self._request.host_bytes_per_rank)
        return len(self._answering) < min(_MOST_AT_ONCE, fitting)

    def _advance(self) -> None:
        self._enter(Phase.GENERATING)
        for of_base, served in self._models.items():
            try:
                served.streams.advance(self._listen)
            except Exception as error:
                if shortage_behind(error) is None:
                    raise
                self._give_up(of_base)
        self._answering = {id_: each for id_, each in self._answering.items() if not each[1].is_over}

    def _give_up(self, of_base: bool) -> None:
        lost = [each for each in self._answering.values() if each[0].of_base == of_base and not each[1].is_over]
        log.warning("Memory ran out, with %d chats under way.", len(lost))
        has_company = len(self._answering) > 1
        advice = "Try again, with fewer chats at a time" if has_company else "Shorten the chat"
        for ask, stream in lost:
            stream.is_over, message = True, f"The server ran out of memory. {advice}."
            self._line.send(Refused(id=ask.id, code=ErrorCode.OUT_OF_MEMORY, message=message, is_temporary=has_company))

    def _load_for(self, ask: Ask) -> ServedModel:
        """The job's own model is needed. Without its base, the server is still of use."""
        try:
            return self._load(of_base=ask.of_base)
        except Exception as error:
            if not ask.of_base:
                raise
            log.exception("The base model cannot be loaded.")
            failure = describe_failure(error)
        release_memory()
        refusal = RefusedError(ask, failure.code, f"The base model cannot be loaded. {failure.message}", None)
        refusal.reply.is_temporary = failure.code.is_outage
        raise refusal

    def _load(self, *, of_base: bool) -> ServedModel:
        self._enter(Phase.LOADING)
        request, began = self._request, time.monotonic()
        base = request.base if of_base else None
        if base is not None and base.problem is not None:
            raise RunError(ErrorCode.MODEL_NOT_FOUND, base.problem)
        options = request.spec.model_options if base is None else base.options
        self._make_room()
        with doing(Work.LOADING):
            source = resolve_source(options, request.locations.get(options.name), request.cache.folder, None)
            if base is not None and base.content_hash is not None:
                source.content_hash = base.content_hash  # So that a folder that has changed is refused.
            folder = weights_folder(source, options, request.cache.folder, to_train=False)
            served = ServedModel(folder, options, self._device, is_chat=of_base and self._is_chat)
        seconds = time.monotonic() - began
        log.info("Loaded %s in %.1f s, in %s on %s.", options.name, seconds, served.model.dtype, self._device.type)
        self._models[of_base] = served
        return served

    def _make_room(self) -> None:
        held = sum(each.model.get_memory_footprint() for each in self._models.values())
        if held and free_bytes(self._device, self._request.host_bytes_per_rank) < _ROOM_FOR_ANOTHER * held:
            log.info("The model and its base do not fit together, so they take turns.")
            self._models.clear()
            release_memory()
