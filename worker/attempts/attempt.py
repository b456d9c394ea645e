"""One stage of one job on this worker, from the claim to the release of its lease."""

import logging
import os
import socket
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path

from redis import RedisError

from tuneyard.core.endpoints import named_endpoints
from tuneyard.core.errors import RunError
from tuneyard.core.inputs.fetching import Fetcher
from tuneyard.core.inputs.locations import Locator
from tuneyard.core.jobs import transitions
from tuneyard.core.jobs.transitions import StaleLeaseError
from tuneyard.core.redaction import Redactor
from tuneyard.core.redis import keys
from tuneyard.core.runs import Failed, Finished, Outcome, Rendezvous, RunRequest, Stopped
from tuneyard.core.spec import Stage
from tuneyard.core.spec.parsing import SpecError
from tuneyard.core.storage.retry_budget import AbandonedError
from tuneyard.core.store.job_store import UnknownJobError

from ..host import health, network
from ..host.context import Host
from ..host.environment import rank_environment
from ..tracking.following import Tracking
from . import blame, exports, machines
from .inputs import fetch_inputs
from .lease_holder import LeaseHolder
from .origin import origin_of
from .relay import Relay
from .serving import fetch_base
from .storage_watch import StorageWatch
from .supervision import Supervisor
from .workspace import Workspace, open_scratch, open_workspace

log = logging.getLogger(__name__)


def take_up_offer(host: Host, job_id: str, token: int) -> None:
    try:
        # A worker that was faulty already must not count among those that this job has broken.
        look = partial(health.examine, host, thoroughly=bool(host.store.get(job_id).workers_broken))
        if (fault := health.unless_hung(host, look)) is not None:
            host.store.apply(job_id, transitions.decline, token=token, worker=host.record.name, why=fault.message)
            return
        holder = LeaseHolder(host, job_id, token)
    except (StaleLeaseError, UnknownJobError, RedisError) as error:
        log.debug("%s: %s", job_id, error)
        return
    log.info("%s: claimed to %s", job_id, holder.lease.stage)
    attempt = _Attempt(host, holder)
    try:
        log.info("%s: released, and now %s", job_id, holder.release(_without_secrets(attempt.run())).status)
    except (StaleLeaseError, UnknownJobError) as error:
        log.info("%s: %s", job_id, error)
        attempt.remove_stale_output()
    except RedisError as error:
        log.warning("%s: Redis is out of reach, so the lease is left to expire: %s", job_id, error)


def _without_secrets(outcome: Outcome) -> Outcome:
    if isinstance(outcome, Failed):
        failure = outcome.failure.model_copy(update={"message": Redactor(os.environ).clean(outcome.failure.message)})
        return outcome.model_copy(update={"failure": failure})
    return outcome


class _Attempt:
    def __init__(self, host: Host, holder: LeaseHolder) -> None:
        self._host = host
        self._holder = holder
        self._output: str | None = None
        self._watch = StorageWatch(host.storage)

    def run(self) -> Outcome:
        with self._watch:
            outcome = self._try_to_run()
        if not isinstance(outcome, Failed):
            return outcome
        failed = outcome if self._watch.error is None else Failed(failure=blame.failure_of(self._watch.error))
        return self._holder.keep_during(lambda: blame.reconsider(failed, self._holder.job.spec, self._host))

    def _try_to_run(self) -> Outcome:
        try:
            return self._run()
        except AbandonedError:
            return Stopped()
        except SpecError as error:
            return blame.refusal(error, self._holder.job.spec, self._host)
        except RunError as error:
            return Failed(failure=error.failure)
        except OSError as error:
            return self._failed(error)

    def _failed(self, error: OSError) -> Failed:
        log.error("%s: the attempt cannot go on: %s", self._holder.job.id, error)
        return Failed(failure=blame.failure_of(error))

    def _run(self) -> Outcome:
        host, holder = self._host, self._holder
        if not holder.wait_until(lambda lease: lease.has_started):
            return Stopped()
        locator = Locator(host.settings, host.storage, host.store)
        inputs = holder.while_renewing(lambda: locator.locate(holder.job.spec, holder.job.project), unless_stopped=True)
        environment = rank_environment(os.environ, host.settings.pass_env)
        is_shared, listener, rendezvous = len(holder.lease.members) > 1, None, None
        only_plans = holder.lease.stage is Stage.PREPARE and holder.job.attempt > 0
        with ExitStack() as cleanup:
            if is_shared:
                environment = network.rank_settings(host.record.address) | environment
            if is_shared and holder.node == 0:
                listener = cleanup.enter_context(network.listen(host.record.address))
                rendezvous = Rendezvous(address=host.record.address, port=listener.getsockname()[1])
            if holder.node == 0 and not only_plans:
                self._begin_output(rendezvous)
            if not holder.wait_until(lambda lease: lease.rendezvous or not is_shared):
                return Stopped()
            fetcher = cleanup.enter_context(Fetcher(host.settings.cache, holder.retry_budget))
            fetch = partial(fetch_inputs, fetcher, inputs, holder.job.spec, host.settings)
            locations = holder.while_renewing(fetch, unless_stopped=True)
            workspace = cleanup.enter_context((open_scratch if only_plans else open_workspace)(host, holder))
            self._output = None if only_plans else holder.job.output
            request = self._request(locations, workspace)
            if request.spec.is_server:
                base, more = holder.while_renewing(partial(fetch_base, host, holder.job, fetcher), unless_stopped=True)
                request = request.model_copy(update={"base": base, "locations": more | locations})
                relay = Relay(host.store.channels, keys.chats(holder.job.id, holder.lease.token))
                listener = cleanup.enter_context(relay).rank_end
            if (server := host.fork_server) is not None:
                holder.while_renewing(lambda: server.await_imports(holder.retry_budget.check), unless_stopped=True)
            with self._tracking(workspace) as tracking:
                supervisor, outcome = self._launch(request, environment, workspace, listener)
                if holder.node == 0 and request.spec.exports_after(request.stage) and isinstance(outcome, Finished):
                    holder.begin_export()
                    outcome = Stopped()
                    if not holder.should_stop:
                        export = request.to_export(holder.job.warnings)
                        export.origin = export.origin.model_copy(update={"name": holder.job.name})
                        supervisor, outcome = self._launch(export, environment, workspace)
                if tracking is not None:
                    tracking.outcome = outcome
            outcome = self._store(workspace, outcome)
            supervisor.conclude(outcome)
            return outcome

    def _tracking(self, workspace: Workspace) -> AbstractContextManager[Tracking | None]:
        if self._holder.node > 0 or self._holder.lease.stage is not Stage.RUN or self._holder.job.spec.is_server:
            return nullcontext()
        return Tracking(self._holder.job, workspace.folder, self._host.settings.pass_env)

    def _launch(
        self,
        request: RunRequest,
        environment: dict[str, str],
        workspace: Workspace,
        listener: socket.socket | None = None,
    ) -> tuple[Supervisor, Outcome]:
        """Returns once the ranks are gone."""
        host, holder = self._host, self._holder
        gpu_ids = [host.record.gpus[slot].id for slot in holder.member.slots] if host.record.gpus else []
        with host.start_ranks(request, environment, gpu_ids, listener, host.fork_server) as ranks:
            supervisor = Supervisor(host, holder, ranks, workspace, self._watch)
            outcome = supervisor.run()
        self._watch.require_unbroken()
        used = request.machines if request.stage is Stage.RUN else []
        return supervisor, holder.retry(lambda: machines.moved_if_too_small(outcome, used, host, holder.job))

    def _store(self, workspace: Workspace, outcome: Outcome) -> Outcome:
        """A run has not finished until storage has its outputs."""
        try:
            workspace.finish()
            self._holder.keep_during(self._watch.look)
            self._watch.require_unbroken()
        except OSError as error:
            failed = self._failed(error)
            return outcome if isinstance(outcome, Failed) else failed
        return outcome

    def _request(self, locations: dict[str, Path], workspace: Workspace) -> RunRequest:
        host, job, lease = self._host, self._holder.job, self._holder.lease
        trains = lease.stage is Stage.RUN
        find_machines = partial(machines.smallest_node, lease=lease) if trains else machines.candidates
        return RunRequest(
            stage=lease.stage,
            spec=self._holder.retry(lambda: exports.spec_to_run(job, host)),
            origin=self._holder.while_renewing(lambda: origin_of(job, host.storage), unless_stopped=True),
            locations=locations,
            output=workspace.folder,
            cache=host.settings.cache_settings.model_copy(update={"refresh": False} if trains else {}),
            endpoints=named_endpoints(job.spec.named_graders, host.settings.grader_endpoints),
            hub_token=exports.hub_token(job, host),
            llama_cpp=host.settings.llama_cpp,
            device="cuda" if trains and host.record.gpus else "cpu",
            machines=self._holder.retry(lambda: find_machines(host, job)),
            avoid=job.avoid,
            may_start_over=not job.attempt,
            stall_seconds=host.settings.stall_seconds,
            limits=host.settings.preparation_limits,
            node=self._holder.node,
            rendezvous=lease.rendezvous,
            shares_output=not host.storage.is_remote,
        )

    def _begin_output(self, rendezvous: Rendezvous | None) -> None:
        outputs, holder, job = self._host.storage.outputs, self._holder, self._holder.job
        name = self._output = (
            f"prepare-{holder.lease.token}" if holder.lease.stage is Stage.PREPARE else str(job.attempt)
        )
        retrying = partial(holder.while_renewing, unless_stopped=True)
        retrying(lambda: outputs.begin(job, name))
        # Listed before publishing, which proves that no later attempt had begun.
        sweep = retrying(lambda: outputs.plan_sweep(job, name))
        # The last attempt may have died between saving a checkpoint and saying so.
        steps = retrying(lambda: outputs.checkpoint_steps(job.model_copy(update={"output": name})))
        step = max(steps, default=None)
        self._watch.require_unbroken()
        # Storage must name the new outputs before the old ones go, and Redis may lose that before it is saved.
        saved = None
        while saved is None or saved.output != name:
            holder.retry(lambda: holder.publish(output=name, rendezvous=rendezvous, checkpoint_step=step))
            saved = retrying(lambda: self._host.store.save(job.id))
        retrying(sweep)

    def remove_stale_output(self) -> None:
        """An attempt that outlived its lease may have written on, where nobody will read or clear."""
        storage, job_id = self._host.storage, self._holder.job.id
        with suppress(RedisError, OSError):
            try:
                job = self._host.store.get(job_id)
            except UnknownJobError:
                if storage.job(job_id).read("job.json") is None:
                    storage.remove_job(job_id)
                return
            if self._output is not None and self._output != job.output:
                storage.outputs.discard(job, self._output)
