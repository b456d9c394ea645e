"""What a preference loss decides about the rest of a run."""

import numpy as np
import pytest
import torch

from tests.support.models import make_model
from tests.support.plain_preferences import pair_rows
from tests.support.rows import write_jsonl
from tests.support.training import request_for, tiny_spec
from tuneyard.core.spec import Training
from tuneyard.core.spec.parsing import parse_spec
from tuneyard.trainer.batching.loader import Loader
from tuneyard.trainer.jobs.train.check import check_run
from tuneyard.trainer.jobs.train.prepare import fit_check_of
from tuneyard.trainer.modeling.dropout import remove_dropout
from tuneyard.trainer.preparation.resolved import resolve_defaults
from tuneyard.trainer.preparation.resolving import resolve_run
from tuneyard.trainer.preparation.run_length import choose_run_length


@pytest.mark.parametrize(("loss", "rate"), [("dpo", 1e-6), ("simpo", 6e-7), ("orpo", 5e-6), ("kto", 1e-6)])
def test_the_learning_rate_is_the_methods_own(loss, rate):
    def resolved(**changes):
        spec = parse_spec({"model": "a/b", "data": {"train": "a.csv"}, "loss": {"type": loss}} | changes)
        return resolve_defaults(spec, contexts={}, precision="fp32").training.learning_rate

    found = [resolved(), resolved(compression={"type": "quantize"}), resolved(adapter={})]
    assert found == pytest.approx([rate, rate, 10 * rate])


def test_little_data_is_not_repeated_often_and_kto_has_rows_for_its_baseline():
    pairs, labels = (choose_run_length(Training(), 12, 1000, feedback) for feedback in ("pairs", "labels"))
    assert (pairs.batch_size, pairs.epochs, labels.batch_size) == (1, 3, 4)


@pytest.fixture(scope="module")
def asked(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    data = write_jsonl(folder / "pairs.jsonl", pair_rows(30))
    return request_for(tiny_spec(models("llama"), data, loss={"type": "dpo"}), folder / "out")


@pytest.fixture(scope="module")
def run(asked):
    return resolve_run(asked, precision="fp32", on_progress=lambda *_: None)


def test_steps_and_memory_count_pairs(run):
    assert (run.plan.total_steps, len(run.plan.examples(1))) == (6, 10)
    assert fit_check_of(run).job_on(None).unsplit_tokens == run.data.train.lengths.reshape(-1, 2).sum(1).max()


def test_check_shows_pairs(asked, capsys):
    check_run(asked)
    shown = capsys.readouterr().out
    for expected in ("30 pairs, in", "line 1, chosen:", "line 1, rejected:", "in batches of 5 pairs"):
        assert expected in shown


@pytest.mark.parametrize("seed", range(12))
def test_no_deal_parts_a_pair_or_overfills_a_micro_batch(run, seed):
    random, examples = np.random.RandomState(seed), run.data.train
    ranks, capacity, packed = random.randint(1, 5), int(random.choice([1, 150, 400])), seed % 3 > 0
    indices, places = examples.members(random.permutation(30)[: random.randint(1, 12)]), []
    expected = np.concatenate([each.labels[each.labels != -100] for each in examples.take(indices)])
    for rank in range(ranks):
        loader = Loader(rank, ranks, capacity, packed, 1, shares_prefixes=seed % 3 == 2, keeps_groups=True)
        for batch in loader.step(1, loader.batch(examples, indices), "token").micro_batches:
            if not batch.is_dummy:
                chosen, rejected = batch.step_examples.view(-1, 2).T
                assert (chosen % 2).tolist() == [0] * len(chosen)
                assert rejected.equal(chosen + 1)
                assert len(chosen) == 1 or batch.input_ids.numel() <= capacity
                assert batch.targets.tolist() == expected[batch.step_targets].tolist()
                assert batch.bundle_ends == batch.example_numbers.bincount().cumsum(0)[1::2].tolist()
                places += batch.step_targets.tolist()
    assert sorted(places) == list(range(len(expected)))


@pytest.mark.parametrize(
    ("family", "noise"),
    [
        ("llama", {"attention_dropout": 0.5}),
        ("opt", {"dropout": 0.5, "layerdrop": 0.5}),
        ("gpt_neox", {"hidden_dropout": 0.5}),
        ("mixtral", {"router_jitter_noise": 0.5}),
    ],
    ids=str,
)
@torch.no_grad()
def test_without_dropout_a_model_in_training_computes_as_in_evaluation(family, noise):
    model, ids = make_model(family, **noise), torch.arange(20)[None]
    expected = model.eval()(ids).logits
    assert not model.train()(ids).logits.equal(expected)
    remove_dropout(model)
    assert model.train()(ids).logits.equal(expected)
