"""What a `serve` job needs of its worker, beyond what every job does."""

from pathlib import Path

from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.inputs.fetching import Fetcher
from tuneyard.core.inputs.locations import Locator
from tuneyard.core.inputs.served import served_job_id, starting_model
from tuneyard.core.jobs.records import JobRecord
from tuneyard.core.runs import StartingModel
from tuneyard.core.spec import ServeSpec
from tuneyard.core.spec.parsing import SpecError
from tuneyard.core.store.job_store import UnknownJobError

from ..host.context import Host
from .inputs import fetch_inputs


def fetch_base(host: Host, server: JobRecord, fetcher: Fetcher) -> tuple[StartingModel, dict[str, Path]]:
    """With its location. That it is gone keeps no one from chatting with the job's own model."""
    try:
        base = starting_model(host.store.get(served_job_id(server)), host.storage)
    except UnknownJobError as error:  # Which would be taken to be about the server.
        raise RunError(ErrorCode.MODEL_NOT_FOUND, f"{error} It has just been deleted.") from error
    spec = ServeSpec.model_construct(model=base.options)
    try:
        inputs = Locator(host.settings, host.storage, host.store).locate(spec, server.project)
        return base, fetch_inputs(fetcher, inputs, spec, host.settings)
    except (SpecError, RunError) as error:
        return base.model_copy(update={"problem": f"{str(error).removesuffix('.')}."}), {}
