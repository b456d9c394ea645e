"""Real attempts on a real Redis, around ranks that follow a script: what each is asked, and what it holds meanwhile."""

import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.support.jobs import add, failed, gpu_worker, worker
from tests.support.scripted_ranks import SUMMARY, ScriptedRanks, ending, until_stopped
from tests.support.stored import opened, write_files
from tuneyard.core.hardware import Machine
from tuneyard.core.jobs import transitions
from tuneyard.core.runs import METRICS, RESOLVED_SPEC, Advanced, Finished, JobWarning, Progress, Stopped, Warned
from tuneyard.core.settings import Settings
from tuneyard.core.spec import Resources
from tuneyard.core.store.durable_store import DurableStore
from tuneyard.service.scheduling.placement.planning import place
from tuneyard.worker.attempts import attempt
from tuneyard.worker.host.context import Host

pytestmark = pytest.mark.slow


@pytest.fixture
def fleet(redis_url, tmp_path, monkeypatch):
    storage = opened(tmp_path / "storage")
    store = DurableStore(redis_url, storage)
    store.rebuild_if_needed(60)
    listing = "".join(f"{index}, GPU-{index}, 81920, H100\n" for index in range(8))
    write_files(tmp_path / "bin", {"nvidia-smi": f"#!/bin/sh\necho '{listing}'\n"}).joinpath("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    usual = {"prepare": ending(Finished()), "train": ending(Finished()), "export": ending(Finished(summary=SUMMARY))}
    scripts, launched = {}, []

    def once_the_nodes_have_met(ranks):
        while ranks.request.rendezvous and len(launched) < ranks.request.spec.resources.nodes:
            yield
        return (yield from scripts[ranks.request.stage](ranks))

    def launch(request, _environment, gpu_ids, *_):
        launched.append(ranks := ScriptedRanks(once_the_nodes_have_met, request, gpu_ids))
        return ranks

    def plan(**options):
        return place(store.tickets(), store.workers.all(600), store.now(), **options)

    def run(**own_scripts):
        """The first job that can be placed, to the end of its lease."""
        scripts.update(usual | own_scripts)
        launched.clear()
        (ticket, slots), *_ = plan().placements
        job = store.apply(ticket.job_id, transitions.offer, ticket=ticket, slots=slots, seconds=60)
        records = [each for each in store.workers.all(600) if each.name in slots]
        settings = Settings(cache=tmp_path / "cache")
        hosts = [Host(each, settings, store, storage, lambda: False, start_ranks=launch) for each in records]
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda host: attempt.take_up_offer(host, job.id, job.leases_given), hosts))
        return store.get(job.id)

    def submit(*workers, **changes):
        for each in workers:
            store.workers.announce(each)
        return add(store, **changes)

    return SimpleNamespace(store=store, run=run, plan=plan, submit=submit, launched=launched)


def test_another_job_can_have_the_gpus_of_all_nodes_during_the_export(fleet):
    store, resources = fleet.store, {"nodes": 2, "gpus_per_node": 2}
    job_id = fleet.submit(gpu_worker("a", 2), gpu_worker("b", 2), resources=resources)
    fleet.run()
    urgent = fleet.submit(resources=resources, priority=9)
    fleet.run()
    store.apply(urgent, transitions.pause)
    seen = {}

    def train(ranks):
        if ranks.request.node:  # It hangs on its way out, and is killed.
            yield from until_stopped(ranks)
            return failed("trainer_crashed")
        yield Advanced(phase="training", progress=Progress(step=9, loss=0.5))
        return Finished()

    def export(ranks):
        yield Advanced(phase="exporting", progress=Progress())
        while (job := store.get(job_id)).lease.slots_held:
            yield
        store.apply(urgent, transitions.resume)
        seen.update(job=job, plan=fleet.plan(preempt=True, quotas={"default": 4}), ranks=ranks)
        while store.get(job_id).running_seconds == job.running_seconds:
            yield
        return Finished(summary=SUMMARY)

    job = fleet.run(train=train, export=export)
    assert [each.slots for each in seen["plan"].placements] == [{"a": [0, 1], "b": [0, 1]}]
    assert (seen["job"].status, seen["job"].phase, seen["plan"].preemptions) == ("running", "exporting", [])
    request = seen["ranks"].request
    assert (request.device, request.world_size, seen["ranks"].gpu_ids, seen["ranks"].is_stopped) == (
        "cpu",
        1,
        [],
        False,
    )
    assert (job.status, job.summary, job.progress.step, job.progress.loss) == ("succeeded", SUMMARY, 9, 0.5)
    assert 0 < job.gpu_seconds == seen["job"].gpu_seconds


@pytest.mark.parametrize("stage", ["train", "export"])
@pytest.mark.parametrize(("order", "status"), [("cancel", "cancelled"), ("pause", "paused"), ("evict", "queued")])
def test_a_stop_at_the_last_step_skips_the_export_and_a_later_one_ends_it(fleet, stage, order, status):
    job_id = fleet.submit(gpu_worker("a"))
    fleet.run()

    def script(ranks):
        fleet.store.apply(
            job_id, getattr(transitions, order), **{"token": 2, "worker": "a"} if order == "evict" else {}
        )
        return Finished() if stage == "train" else (yield from until_stopped(ranks))

    job = fleet.run(**{stage: script})
    assert (job.status, job.crashes_in_a_row, fleet.launched[-1].request.stage) == (status, 0, stage)


def test_a_job_that_is_preempted_at_its_last_step_is_exported(fleet):
    job_id = fleet.submit(gpu_worker("a"))
    fleet.run()

    def train(_ranks):
        fleet.store.apply(job_id, transitions.preempt, token=2, in_favour_of=None)
        yield
        return Finished()

    assert fleet.run(train=train).status == "succeeded"


def test_a_crashed_export_is_tried_again_and_a_failed_one_fails_the_job(fleet):
    fleet.submit(gpu_worker("a"))
    fleet.run()
    assert fleet.run(export=ending(failed("trainer_crashed"))).status == "queued"
    assert fleet.run(export=ending(failed("export_check_failed"))).error.code == "export_check_failed"


def h100(host_gib):
    return Machine(gpu="H100", gpu_memory_mib=80 << 10, host_memory_mib=host_gib << 10)


def test_preparation_weighs_each_kind_of_worker_and_again_after_a_resume_with_other_resources(fleet):
    kinds = [gpu_worker("a", 2, host_gib=96), gpu_worker("b", 2, host_gib=96), gpu_worker("c", 4, host_gib=800)]
    others = [worker("cpu", 2, host_memory_mib=1), gpu_worker("d", pool="other"), gpu_worker("e", host_gib=20)]
    job_id = fleet.submit(*kinds, *others)
    fleet.run(prepare=ending(Finished(too_small=[h100(48), h100(20)])))
    assert fleet.launched[0].request.machines == [h100(48), h100(200), h100(20)]

    def train(ranks):
        for name in (RESOLVED_SPEC, METRICS):
            (ranks.request.output / name).write_text(name)
        yield Advanced(phase="training", progress=Progress(step=3))
        return Stopped()

    def prepare(ranks):
        assert {path.read_text() for path in ranks.request.output.iterdir()} == {RESOLVED_SPEC, METRICS}
        yield Advanced(phase="preparing", progress=Progress())
        return Finished()

    fleet.run(train=train)
    assert fleet.launched[0].request.machines == [h100(200)]
    fleet.store.apply(job_id, transitions.pause)
    fleet.store.apply(job_id, transitions.resume, resources=Resources(gpus_per_node=2), on_gpus=True)
    job, request = fleet.run(prepare=prepare), fleet.launched[0].request
    assert (request.stage, request.machines, request.may_start_over) == ("prepare", [h100(96), h100(400)], False)
    assert (job.output, job.progress.step, fleet.plan().placements[0].slots) == ("1", 3, {"a": [0, 1]})


def test_nodes_plan_for_the_smallest_of_them(fleet):
    fleet.submit(gpu_worker("a", host_gib=99), gpu_worker("b", host_gib=50), resources={"nodes": 2})
    fleet.run()
    fleet.run()
    assert [each.request.machines for each in fleet.launched] == [[h100(50)], [h100(50)], []]


def test_a_job_moves_off_a_small_worker_that_came_after_its_preparation(fleet):
    fleet.submit(worker("preparer", 0))
    fleet.run()
    assert fleet.launched[0].request.machines == []
    for each in (gpu_worker("a", host_gib=48), gpu_worker("b", 2, host_gib=400)):
        fleet.store.workers.announce(each)
    refuse = ending(failed("out_of_memory"))
    job = fleet.run(train=refuse)
    assert (job.status, job.crashes_in_a_row, job.too_small) == ("queued", 0, [h100(48)])
    assert fleet.run(train=refuse).error.code == "out_of_memory"
    assert fleet.launched[0].request.machines == [h100(200)]


def test_a_fast_path_that_fails_is_avoided_once_and_tried_again_on_resume(fleet):
    job_id = fleet.submit(gpu_worker("a"), max_attempts=1)
    fleet.run()
    statuses = [
        fleet.run(train=ending(failed("kernel_failed", avoid=path))).status for path in ("compile", "fp8", "fp8")
    ]
    assert (statuses, fleet.launched[0].request.avoid) == (["queued", "queued", "failed"], ["compile", "fp8"])
    fleet.store.apply(job_id, transitions.resume)
    fleet.run()
    assert fleet.launched[0].request.avoid == []


def test_warnings_come_from_any_node_once_each_bounded_and_without_secrets(fleet, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_of_the_operator")
    job_id = fleet.submit(gpu_worker("a"), gpu_worker("b"), resources={"nodes": 2})
    fleet.run()

    def train(ranks):
        for number in range(30):
            yield Warned(warning=JobWarning(code="kernel_fallback", message=f"{number // 2} hf_of_the_operator"))
        if ranks.request.node:
            yield Warned(warning=JobWarning(code="slow_network", message="x" * 9999))
        return Finished()

    job = fleet.run(train=train)
    expected = [*(("kernel_fallback", f"{number} [hidden]") for number in range(5)), ("slow_network", "x" * 1000)]
    assert [(each.code, each.message) for each in job.public().warnings] == expected
    assert [(each.reason, each.message) for _, each in fleet.store.events(job_id) if each.type == "warned"] == expected
