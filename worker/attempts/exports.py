"""What a job of the kind `export` needs from its worker, beyond its spec."""

from tuneyard.core.jobs.records import JobRecord
from tuneyard.core.spec import AnySpec, BaseSpec, ExportSpec, Spec, ToHub

from ..host.context import Host


def uploads(spec: BaseSpec) -> bool:
    return isinstance(spec, ExportSpec) and isinstance(spec.to, ToHub)


def hub_token(job: JobRecord, host: Host) -> str | None:
    """A job whose project has none has been refused by now."""
    return host.settings.hub_tokens[job.project] if uploads(job.spec) else None


def spec_to_run(job: JobRecord, host: Host) -> AnySpec:
    spec = job.spec_to_run
    if isinstance(spec, ExportSpec) and job.parents:
        training = host.store.get(job.parents[0][0]).spec
        return spec.with_system(training.data.system if isinstance(training, Spec) else None)
    return spec
