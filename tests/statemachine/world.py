"""An independent model of the world around the machine.

It sends requests and reports, carries out effects on its own books, and asserts the invariants as it goes. Of the
machine it sees only the effects and the name of the state, never the data.
"""

from dataclasses import dataclass

from statemachine import effects as fx
from statemachine.data import Data
from statemachine.events import Create, Delete, Expire, NeedFallback, Prewarm, Resume, Settle, Shutdown, Unload
from statemachine.machine import Machine
from statemachine.reports import Done, Failed, ReplicaLost, RuntimeLost
from statemachine.row import Row
from statemachine.table import ANY, TABLE
from statemachine.tenants import TenantState, TenantStates
from statemachine.terms import Kind, Outcome, ReplicaId, RuntimeInfo, State

INFALLIBLE = (fx.Release, fx.IdleTimer, fx.Backoff, fx.ReplicaBackoff, fx.BalanceTimer)


@dataclass
class Client:
    kind: Kind
    has_state: bool = False
    away: bool = False
    deleted: bool = False


def runtime_of(epoch):
    return RuntimeInfo(epoch, f"group-{epoch}", f"tcp://proxy-{epoch}")


class World:
    def __init__(self, policy, stored=(), table=TABLE):
        """`stored` holds the `(tenant, kind, away)` that an earlier server left."""
        self.policy = policy
        self.clients = {tenant: Client(kind, has_state=True, away=away) for tenant, kind, away in stored}
        tenants = TenantStates(
            TenantState(tenant, kind, ever_attached=True, away=away) for tenant, kind, away in stored
        )
        watchdog = Row("W", [Settle], ANY, when=[self._settles_for_ever], do=None, why="")
        self.machine = Machine(Data(policy, tenants), [watchdog, *table])
        self.state = State.COLD

        self.pending = {}  # request -> faults it has sat through
        self.outcomes = {}
        self.effects = []
        self.cancelled = []  # these may still end
        self.reported = []  # these may arrive again
        self.tickets = set()

        self.epoch = 0
        self.allocated = set()  # epochs that hold a placement group
        self.live = None
        self.url = None
        self.published = set()
        self.trainer = "off"
        self.slots = {}
        self.replicas = {}  # The live runtime's replicas, each mapped to its phase.
        self.homes = {}
        self.moving = None
        self.dedicated = False
        self.pinned = self.timer_fired = self.closing = self.exited = False

    # What clients do

    def create(self, tenant, kind):
        return self._ask_for_slot(Create(tenant, kind), kind)

    def resume(self, tenant):
        return self._ask_for_slot(Resume(tenant), None)

    def _ask_for_slot(self, request, kind):
        client = self.clients.get(request.tenant, kind and Client(kind))
        at_once = None
        if self.closing:
            at_once = Outcome.UNAVAILABLE
        elif client is None or client.deleted:
            at_once = Outcome.GONE
        elif self.slots.get(request.tenant) == "attached":
            at_once = Outcome.OK
        elif any(Kind.FULL in (client.kind, other.kind) for other in self._present() if other is not client):
            at_once = Outcome.CONFLICT
            if request.tenant not in self.clients:
                client.deleted = True  # the caller stored it before asking
                self.clients[request.tenant] = client
        else:
            client.away = False
            self.clients[request.tenant] = client
        self._request(request, at_once)
        assert self.outcomes.get(request) == at_once
        return request

    def delete(self, tenant):
        if tenant in self.clients:
            self.clients[tenant].deleted = True
        return self._request(Delete(tenant))

    def expire(self, tenant):
        if tenant in self.clients and tenant not in self._waiting():
            self.clients[tenant].away = True
        self._deliver(Expire(tenant))

    def prewarm(self):
        self.pinned = not self.closing
        return self._request(Prewarm())

    def unload(self):
        self.pinned = False
        return self._request(Unload())

    def shutdown(self):
        self.pinned, self.closing = False, True
        return self._request(Shutdown())

    def need_fallback(self, epoch):
        request = self._request(NeedFallback(epoch))
        if epoch != self.live:
            assert self.outcomes.get(request) is Outcome.UNAVAILABLE
        return request

    def _request(self, request, refusal=None):
        self.pending[request] = 0
        self._deliver(request, refusal=refusal)
        return request

    # What workers and timers do

    def finish(self, effect):
        self.effects.remove(effect)
        match effect:
            case fx.StartRuntime():
                self.allocated.add(effect.epoch)
                self.live, self.timer_fired = effect.epoch, False
                self.replicas = {ReplicaId(index): "up" for index in range(self.policy.replicas)}
            case fx.ReleaseReplica():
                for run in effect.runs:
                    self._vacate(run)
                self.replicas[effect.replica] = "released"
            case fx.ReplicaBackoff():
                self.replicas[effect.replica] = "rested"
            case fx.StartReplica():
                self.replicas[effect.replica] = "up"
            case fx.StartTrainer() | fx.StartFallback():
                self.trainer = "up"
            case fx.StopTrainer():
                self.trainer = "off"
            case fx.Attach():
                self.slots[effect.tenant] = "attached"
                self.clients[effect.tenant].has_state = True
            case fx.Detach():
                self._vacate(effect.tenant)
                client = self.clients[effect.tenant]
                if self.moving == effect.tenant and (client.away or client.deleted):
                    self.moving = None
            case fx.Release():
                self.allocated.discard(effect.epoch)
            case fx.IdleTimer():
                self.timer_fired = True
        self._report(self._done(effect))

    def fail(self, effect):
        self.effects.remove(effect)
        if isinstance(effect, fx.Attach):
            self._vacate(effect.tenant)
        elif isinstance(effect, fx.StartReplica):
            self.replicas[effect.replica] = "released"
        elif isinstance(effect, fx.StartFallback):
            self.trainer = "off"
        is_contained = isinstance(effect, fx.Attach | fx.StartFallback | fx.StartReplica)
        self._report(Failed(effect, cause="it broke"), fault=not is_contained)

    def lose(self, epoch):
        real = epoch == self.epoch and bool(self.live or self._running(fx.StartRuntime))
        self._deliver(RuntimeLost(epoch, cause="it broke"), fault=real, stale=not real)

    def lose_replica(self, epoch, replica):
        real = epoch == self.live and self.replicas.get(replica) == "up"
        is_last = real and self._up() == [replica]
        if real and not is_last:
            self.replicas[replica] = "lost"
            for request in self.pending:
                self.pending[request] += self.homes.get(self._party(request)) == replica
        # A report that is not true yet could come true, and so cannot be repeated as a stale one.
        send = self._report if real else self._deliver
        send(ReplicaLost(epoch, replica, cause="it broke"), fault=is_last, stale=not real)

    def _vacate(self, tenant):
        del self.slots[tenant]
        self.homes.pop(tenant, None)

    def end_late(self, effect, succeeds):
        self.cancelled.remove(effect)
        if succeeds and isinstance(effect, fx.StartRuntime | fx.StartTrainer | fx.StartFallback):
            self.allocated.add(effect.epoch)
        self._report(self._done(effect) if succeeds else Failed(effect), stale=True)

    def repeat(self, report):
        self._deliver(report, stale=True)

    def _done(self, effect):
        return Done(effect, runtime_of(effect.epoch) if isinstance(effect, fx.StartRuntime) else None)

    def _report(self, report, **how):
        self.reported.append(report)
        self._deliver(report, **how)

    def come_to_rest(self, timers=False):
        """Without new requests or faults, activity ends, and in the state that the settings promise."""
        for _ in range(100):
            effects = [effect for effect in self.effects if timers or not isinstance(effect, fx.IdleTimer)]
            if not effects:
                return self._check_rest()
            self.finish(effects[0])
        raise AssertionError("activity never ends")

    # Carrying out effects

    def _deliver(self, event, *, fault=False, stale=False, refusal=None):
        self._event, self._fault, self._refusal, self._rounds = event, fault, refusal, 0
        if fault:
            self.pending = {request: faults + 1 for request, faults in self.pending.items()}
        self._struck_out = {self._party(r) for r, faults in self.pending.items() if faults >= self.policy.strike_limit}
        transitions = self.machine.handle(event)
        for transition in transitions:
            self.state = transition.dest
            for effect in transition.effects:
                self._carry_out(effect)
        if stale:
            assert all([type(e) for e in t.effects] == [fx.Discard] for t in transitions), "a stale event counted"
        if fault:
            assert self._running(fx.Release) and self._running(fx.Backoff), "a fault was ignored"
        if isinstance(event, ReplicaLost) and not (fault or stale):
            assert self.live, "one replica's loss stopped the others"
        self._check()

    def _settles_for_ever(self, *_):
        self._rounds += 1
        assert self._rounds < 100, "settling never ends"
        return False

    def _carry_out(self, effect):
        if isinstance(effect, fx.SlowEffect):
            assert effect.ticket not in self.tickets and not self.exited
            self._begin(effect)
            self.tickets.add(effect.ticket)
            self.effects.append(effect)
        match effect:
            case fx.CancelEffect(slow):
                assert slow in self.effects and not isinstance(slow, fx.Release)
                is_spared = isinstance(slow, fx.Attach | fx.Detach) and self.replicas.get(slow.home) != "lost"
                assert not (is_spared and self.url), "work on a healthy replica was cancelled"
                self.effects.remove(slow)
                self.cancelled.append(slow)
            case fx.Discard(epoch):
                assert epoch != self.live, "the live runtime was discarded"
                self.allocated.discard(epoch)
            case fx.PublishUrl(runtime):
                assert runtime == runtime_of(self.live), "a URL of no live runtime"
                assert runtime.epoch not in self.published, "a URL was published twice"
                self.published.add(runtime.epoch)
                self.url = runtime.proxy_url
            case fx.RetractUrl(epoch):
                assert self.url == runtime_of(epoch).proxy_url
                self.url = None
            case fx.Forget(tenant):
                client = self.clients.pop(tenant)
                assert client.deleted and tenant not in self.slots
                assert not (client.has_state and self._running(fx.Release)), "forgotten while it may be being saved"
            case fx.Answer():
                self._check_reply(effect.request, effect.outcome)
                del self.pending[effect.request]
                self.outcomes[effect.request] = effect.outcome
            case fx.Exit():
                assert self.closing and not (self.exited or self.pending or self.effects or self.allocated)
                self.exited = True

    def _begin(self, effect):
        if isinstance(effect, fx.StartRuntime):
            assert not (self.allocated or self.effects), "runtimes overlap, or the backoff was skipped"
            assert effect.epoch > self.epoch
            assert self.pinned or self._waiting(), "a start without a reason"
            self.epoch = effect.epoch
            self.pinned |= self.policy.prewarm
        elif isinstance(effect, fx.Release):
            self._begin_release(effect)
        elif isinstance(effect, fx.Backoff):
            assert self._fault and effect.delay_s > 0
        else:
            assert effect.epoch == self.live and self.url, "work for a runtime that is not live"
            self._begin_inside(effect)

    def _begin_release(self, effect):
        assert effect.epoch == self.epoch and not (self.url or self.effects)
        assert self.live or self._fault or any(isinstance(j, fx.StartRuntime) for j in self.cancelled[-1:])
        spent = self.dedicated and not self.slots
        unwanted = not (self.slots or self._waiting() or self.pinned or self._lingering)
        assert self._fault or self._asked(Unload, Shutdown) or spent or unwanted, "a release without a reason"
        assert effect.save != self._fault
        self.live, self.trainer, self.slots, self.dedicated = None, "off", {}, False
        self.replicas, self.homes, self.moving = {}, {}, None

    def _begin_inside(self, effect):
        match effect:
            case fx.StartTrainer():
                assert self.trainer == "off", "two trainers"
                assert self._trains(self._waiting())
                self.trainer = "starting"
            case fx.StartFallback():
                assert self.trainer == "off", "two trainers"
                assert self._asked(NeedFallback) and (self.slots or self._waiting()), "a trainer that nobody needs"
                self.trainer = "starting"
            case fx.StopTrainer():
                assert self.trainer == "up" and not (self._trains([*self.slots, *self._waiting()]) or self._lingering)
                self.trainer = "stopping"
            case fx.Attach(tenant=tenant):
                client = self.clients[tenant]
                assert (tenant in self._waiting() or tenant == self.moving) and tenant not in self.slots
                assert (effect.home is None) == (client.kind is Kind.SAMPLER)
                if effect.home:
                    assert effect.home in self._up(), "placed on a replica that is not up"
                    assert self._runs_on(effect.home) == min(map(self._runs_on, self._up())), "placed unevenly"
                    self.homes[tenant] = effect.home
                if tenant == self.moving:
                    self.moving = None
                assert not self.dedicated, "attached to a full fine-tune's runtime"
                assert client.kind is Kind.SAMPLER or self.trainer == "up"
                assert client.kind is not Kind.FULL or not self.slots, "full fine-tuning shares the runtime"
                self.slots[tenant] = "attaching"
                self.dedicated = client.kind is Kind.FULL
            case fx.Detach(tenant=tenant):
                client = self.clients[tenant]
                assert self.slots[tenant] == "attached" and effect.home == self.homes.get(tenant)
                if not (client.away or client.deleted):
                    assert isinstance(self._event.effect, fx.BalanceTimer) and not self.moving
                    assert self._runs_on(effect.home) - min(map(self._runs_on, self._up())) >= 2, "a needless move"
                    self.moving = tenant
                assert effect.save == (self._trains([tenant]) and not client.deleted)
                self.slots[tenant] = "detaching"
            case fx.ReleaseReplica(replica=replica):
                assert self.replicas[replica] == "lost"
                assert set(effect.runs) == {run for run, home in self.homes.items() if home == replica}
                assert not any(getattr(each, "home", None) == replica for each in self.effects)
                self.replicas[replica] = "releasing"
                self.slots |= dict.fromkeys(effect.runs, "evicting")
                if self.moving in effect.runs:
                    self.moving = None
            case fx.ReplicaBackoff():
                assert self.replicas[effect.replica] == "released" and effect.delay_s > 0
                self.replicas[effect.replica] = "backing off"
            case fx.StartReplica(replica=replica):
                assert self.replicas.pop(ReplicaId(replica.index, replica.restarts - 1)) == "rested"
                self.replicas[replica] = "starting"
            case fx.BalanceTimer():
                assert self._gap() >= 2 and not (self._running(fx.BalanceTimer) or self.moving)
            case fx.IdleTimer():
                assert effect.delay_s == self.policy.idle_timeout_s

    def _check_reply(self, request, outcome):
        assert request in self.pending, "answered twice"
        party = self._party(request)
        match request, outcome:
            case _ if request is self._event and outcome == self._refusal:
                pass
            case Create() | Resume() | Prewarm(), Outcome.UNAVAILABLE:
                assert self.closing
            case Create() | Resume(), Outcome.OK:
                assert self.slots[party] == "attached"
            case Create() | Resume(), Outcome.GONE:
                assert self.clients[party].deleted
            case Create() | Resume(), Outcome.FAILED:
                assert party in self._struck_out or self._event.effect.tenant == party
                self.clients[party].deleted = not self.clients[party].has_state
            case Prewarm(), Outcome.OK:
                assert self.url
            case Prewarm(), Outcome.CONFLICT:
                assert isinstance(self._event, Unload)
            case Prewarm(), Outcome.FAILED:
                assert party in self._struck_out
                self.pinned = False
            case NeedFallback(), Outcome.OK:
                assert request.epoch == self.live and self.trainer == "up"
            case NeedFallback(), Outcome.FAILED:
                assert isinstance(self._event, Failed) and isinstance(self._event.effect, fx.StartFallback)
            case NeedFallback(), Outcome.UNAVAILABLE:
                assert request.epoch != self.live or self.state is not State.SERVING_N_TENANTS
            case Delete(), Outcome.OK:
                assert request.tenant not in self.clients
            case Unload() | Shutdown(), Outcome.OK:
                assert not (self.allocated or self._running(fx.StartRuntime) or self._running(fx.Release))
            case _:
                raise AssertionError(f"{request} was answered {outcome}")

    # What must hold between events

    def _check(self):
        occupied = bool(self.slots or self._waiting())
        if self.url:
            assert self.state is (State.SERVING_N_TENANTS if occupied else State.WARM_IDLE)
        else:
            assert self.state is (State.DRAINING if self._running(fx.Release) else State.COLD)
        assert bool(self.url) == bool(self.live)
        assert bool(self.live) == bool(self._up()), "a runtime without a replica"
        assert not {"lost", "released", "rested"} & set(self.replicas.values()), "a replica was left as it was"
        assert self.moving is None or self.slots.get(self.moving) == "detaching", "a move was dropped"
        if occupied:
            self.timer_fired = False
        idling = self.state is State.WARM_IDLE and self._lingering and self.policy.idle_timeout_s is not None
        assert len(self._running(fx.IdleTimer)) == idling
        assert self.allocated <= {self.live, *(effect.epoch for effect in self._running(fx.Release))}, "a start leaked"
        assert not any(self.clients[tenant].deleted for tenant in self._waiting())
        assert not any(self._party(request) in self._struck_out - {None} for request in self.pending), "waits for ever"
        assert not self._asked(NeedFallback) or (occupied and self.trainer in ("starting", "stopping"))
        assert not (self.closing and (self._waiting() or self._asked(Prewarm)))

    def _check_rest(self):
        assert not self.pending
        assert not any(client.deleted for client in self.clients.values()), "a deleted tenant stayed"
        assert not any(self.clients[tenant].away for tenant in self.slots), "an away tenant kept its slot"
        assert self.exited == self.closing
        assert not self.live or (len(self._up()) == self.policy.replicas and self._gap() <= 1)
        assert self.live or not self.pinned
        if self.live and not self.slots:
            assert not self.dedicated, "the runtime survived full fine-tuning"
            assert self._lingering or (self.pinned and self.trainer == "off")

    @property
    def _lingering(self):
        return self.policy.keep_warm and not self.timer_fired

    def _up(self):
        return [replica for replica, phase in self.replicas.items() if phase == "up"]

    def _runs_on(self, replica):
        return list(self.homes.values()).count(replica)

    def _gap(self):
        runs = [self._runs_on(replica) for replica in self._up()]
        return max(runs) - min(runs)

    def _present(self):
        return [client for client in self.clients.values() if not (client.away or client.deleted)]

    def _waiting(self):
        return {request.tenant for request in self.pending if isinstance(request, Create | Resume)}

    def _party(self, request):
        """Those who strike out together."""
        return request.tenant if isinstance(request, Create | Resume) else {Prewarm: Prewarm}.get(type(request))

    def _asked(self, *kinds):
        return any(isinstance(request, kinds) for request in self.pending)

    def _running(self, kind):
        return [effect for effect in self.effects if isinstance(effect, kind)]

    def _trains(self, tenants):
        return any(self.clients[tenant].kind is not Kind.SAMPLER for tenant in tenants)
