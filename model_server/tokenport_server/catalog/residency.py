"""Which models are in memory, and whose turn it is. No I/O happens here, and the time is an argument."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

_LONGEST_PAUSE = 60.0  # between tries to load a model; an engine that lives this long has its failures forgiven


class State(Enum):
    UNLOADED = auto()
    LOADING = auto()
    LOADED = auto()
    UNLOADING = auto()
    FAILED = auto()
    ASLEEP = auto()  # only in a listing: to a `Residency` it is unloaded, and nobody asks for it


@dataclass(frozen=True)
class Limits:
    max_loaded: int | None = None
    idle_seconds: float | None = None


@dataclass
class Slot:
    """One listed model."""

    name: str
    state: State = State.UNLOADED
    open: int = 0  # requests that are using it
    admitted_at: float = 0.0
    used_at: float = 0.0
    loaded_at: float = 0.0
    dismissed: bool = False  # it takes no more requests, and is unloaded after its last
    owed: bool = False  # it is to be loaded whether or not anyone asks
    failures: int = 0  # in a row
    retry_at: float = 0.0
    too_large: bool = False  # it did not fit even alone, so no other makes way for it


@dataclass
class Plan:
    admit: list[str] = field(default_factory=list)  # models whose waiting requests may now begin
    unload: list[str] = field(default_factory=list)
    load: str | None = None
    wake_at: float = math.inf  # when to plan again, if nothing happens before


class Residency:
    """Is told what happened, and says what to do next.

    Models load one at a time, so that each sees the memory that the others have left. The one that has been awaited
    longest goes first, and a model that has just loaded admits all who wait for it. So no request starves.
    """

    def __init__(self, names: Iterable[str], limits: Limits) -> None:
        self.slots = {name: Slot(name) for name in names}
        self._limits = limits
        self._crowds: list[set[str]] = []  # models that were found not to fit in memory together

    def plan(self, awaited: list[str], now: float) -> Plan:
        """`awaited` are the models that requests wait for, longest first. Loads and unloads count as begun."""
        plan = Plan()
        queue = [self.slots[name] for name in awaited] + [slot for slot in self.slots.values() if slot.owed]
        absent = [slot for slot in queue if slot.state in (State.UNLOADED, State.FAILED)]
        plan.wake_at = min((slot.retry_at for slot in absent if slot.retry_at > now), default=math.inf)
        due = next((slot for slot in absent if slot.retry_at <= now), None)
        leaving = None
        if due and not any(slot.state in (State.LOADING, State.UNLOADING) for slot in self.slots.values()):
            if self._has_room_for(due):
                due.state, plan.load = State.LOADING, due.name
            elif due.name in awaited:
                leaving = min(self._loaded(), key=_order_of_leaving)

        for slot in self._loaded():
            fresh = slot.admitted_at == -math.inf
            must_go = slot.dismissed or slot is leaving
            expires_at = slot.used_at + (self._limits.idle_seconds or math.inf)
            if slot.name in awaited and (fresh or not must_go):
                plan.admit.append(slot.name)
            elif not slot.open and (must_go or expires_at <= now):
                slot.state, slot.dismissed = State.UNLOADING, False
                plan.unload.append(slot.name)
            elif not slot.open:
                plan.wake_at = min(plan.wake_at, expires_at)
        return plan

    def admitted(self, name: str, now: float) -> None:
        self.slots[name].open += 1
        self.slots[name].admitted_at = now

    def released(self, name: str, now: float) -> None:
        self.slots[name].open -= 1
        self.slots[name].used_at = now

    def loaded(self, name: str, now: float) -> None:
        slot = self.slots[name]
        slot.state, slot.owed, slot.too_large = State.LOADED, False, False
        slot.loaded_at, slot.used_at, slot.admitted_at = now, now, -math.inf

    def unloaded(self, name: str) -> None:
        self.slots[name].state, self.slots[name].failures = State.UNLOADED, 0

    def failed(self, name: str, now: float, for_memory: bool) -> bool:
        """A load failed. Returns whether that is final, or else others will make way for another try."""
        slot, others = self.slots[name], {other.name for other in self._loaded()}
        if for_memory and others and not slot.too_large:
            self._crowds.append({name, *others})
            slot.state = State.UNLOADED
            return False
        if for_memory:
            slot.too_large = True
            self._crowds = [crowd for crowd in self._crowds if name not in crowd]
        slot.state, slot.dismissed = State.FAILED, False
        _back_off(slot, now)
        return True

    def lost(self, name: str, now: float) -> None:
        slot = self.slots[name]
        slot.state, slot.owed, slot.dismissed = State.UNLOADED, not slot.dismissed, False
        if now - slot.loaded_at >= _LONGEST_PAUSE:
            slot.failures = 0
        _back_off(slot, now)

    def _loaded(self) -> list[Slot]:
        return [slot for slot in self.slots.values() if slot.state is State.LOADED]

    def _has_room_for(self, slot: Slot) -> bool:
        together = {slot.name, *(other.name for other in self._loaded())}
        within_count = len(together) <= (self._limits.max_loaded or math.inf)
        return within_count and not any(crowd <= together for crowd in self._crowds)


def _order_of_leaving(slot: Slot) -> tuple[bool, bool, float]:
    """Idle models first. A busy one that is chosen admits nobody, so it stays the choice until it is idle."""
    return not slot.dismissed, slot.open > 0, slot.admitted_at if slot.open else slot.used_at


def _back_off(slot: Slot, now: float) -> None:
    slot.retry_at = now + min(2 ** min(slot.failures, 10), _LONGEST_PAUSE)
    slot.failures += 1
