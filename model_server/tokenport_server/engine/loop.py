"""The engine: requests go in, and each step's token events come out."""

from concurrent.futures import Future, wait

from llguidance import LLMatcher

from tokenport_server.engine.blocks import Kind
from tokenport_server.engine.constraint import Grammars
from tokenport_server.engine.draft_model import DraftModel
from tokenport_server.engine.drafts import Drafter
from tokenport_server.engine.images import ImageQueue, Tower
from tokenport_server.engine.jobs import Events, Jobs
from tokenport_server.engine.messages import EngineStats, TokenRequest
from tokenport_server.engine.scheduler import Limits, Scheduler
from tokenport_server.engine.sequence import Sequence
from tokenport_server.engine.step import DraftingRunner, OverlappingRunner, Runner
from tokenport_server.engine.stepping import LockStep, Overlapped
from tokenport_server.engine.tiers import LowerTiers
from tokenport_server.errors import IMAGE_REFUSED


class Engine:
    """For one thread. It drafts, and overlaps steps, where its runner can."""

    def __init__(
        self,
        runner: Runner,
        limits: Limits,
        grammars: Grammars | None = None,
        tiers: LowerTiers | None = None,
        tower: Tower | None = None,
        draft_model: DraftModel | None = None,
    ) -> None:
        self._grammars = grammars or Grammars((), ())
        self._compiling: dict[int, tuple[TokenRequest, Future[LLMatcher]]] = {}
        self.images = ImageQueue(tower) if tower else None
        drafter = Drafter(runner.step_costs[: limits.rows] if isinstance(runner, DraftingRunner) else (), draft_model)

        def release(sequence: Sequence) -> None:
            runner.release(sequence)
            drafter.release(sequence)

        self.scheduler = Scheduler(limits, release, tiers, self.images)
        self._jobs = Jobs(self.scheduler)
        stepping = Overlapped if isinstance(runner, OverlappingRunner) else LockStep
        self._stepping = stepping(runner, self.scheduler, self._jobs, drafter)

    @property
    def busy(self) -> bool:
        tiers = self.scheduler.tiers
        in_background = self._compiling or (tiers and tiers.busy) or (self.images and self.images.busy)
        return bool(self._jobs.open or self._jobs.events or in_background)

    def stats(self) -> EngineStats:
        scheduler, stepping = self.scheduler, self._stepping
        pools = scheduler.cache.pools
        windows, states = pools.get(Kind.WINDOW), pools.get(Kind.STATE)
        return EngineStats(
            waiting=len(scheduler.waiting) + len(self._compiling),
            running=len(scheduler.running),
            blocks_used=pools[Kind.FULL].used,
            blocks=scheduler.limits.blocks,
            window_blocks_used=windows.used if windows else 0,
            window_blocks=scheduler.limits.window_blocks,
            states_used=states.used if states else 0,
            states=states.size if states else 0,
            steps=stepping.steps,
            step_tokens=self._jobs.computed_tokens,
            preemptions=scheduler.preemptions,
            drafted_tokens=stepping.drafted_tokens,
            accepted_tokens=stepping.accepted_tokens,
            hit_tokens=dict(scheduler.hit_tokens),
        )

    def add(self, request_id: int, request: TokenRequest) -> None:
        if request.grammar:
            self._compiling[request_id] = request, self._grammars.compile(request.grammar)
        else:
            self._begin(request_id, request, None)

    def cancel(self, request_id: int, choice: int | None = None) -> None:
        """End a request, or one choice of it, with no event. What has ended already is ignored."""
        if request_id in self._compiling:
            request, compiled = self._compiling[request_id]
            for index in list(request.choices) if choice is None else [choice]:
                request.choices.pop(index, None)
            if not request.choices:
                del self._compiling[request_id]
                if all(other is not compiled for _, other in self._compiling.values()):
                    compiled.cancel()
        self._jobs.cancel(request_id, choice)

    def step(self) -> Events:
        """Where steps overlap, the events are those of the step before, and the device is at work on this one."""
        if self._compiling:
            self._begin_compiled()
        if self.images:
            self._follow_images(self.images)
        self._stepping.step()
        events, self._jobs.events = self._jobs.events, []
        return events

    def _begin(self, request_id: int, request: TokenRequest, matcher: LLMatcher | None) -> None:
        constraints = {}
        for choice, made in request.choices.items() if matcher or request.thought_budget else ():
            constraint = constraints[choice] = self._grammars.constraint(matcher, request.thought_budget)
            for token in made:
                constraint.accept(token)
        self._jobs.begin(request_id, request, constraints)
        if request.images and not self.images and (job := self._jobs.open.get(request_id)):
            self._jobs.fail(job, f"{IMAGE_REFUSED}: the engine has no vision tower.")

    def _follow_images(self, images: ImageQueue) -> None:
        scheduler = self.scheduler
        for sequence, failure in images.work(scheduler.waiting, idle=scheduler.only_encodes).items():
            if sequence in scheduler.waiting:  # else another choice of its request has failed
                scheduler.end_encoding(sequence)
                if failure:
                    self._jobs.fail(scheduler.waiting[sequence], failure)

    def _begin_compiled(self) -> None:
        """With nothing else to do, wait a moment for the next grammar: not long, since commands may come."""
        if not self._jobs.open:
            wait([next(iter(self._compiling.values()))[1]], timeout=0.005)
        for request_id, (request, compiled) in list(self._compiling.items()):
            if compiled.done():
                del self._compiling[request_id]
                self._begin(request_id, request, compiled.result())
