import pytest
import torch
from peft import PeftModel
from transformers import AutoTokenizer, GenerationConfig

from tests.support.grids import full
from tests.support.models import DONE, make_model, make_tokenizer
from tests.support.plain_loop import assert_same_curve, assert_same_weights, load_plain, plain_train
from tests.support.rows import chat_rows, merged, write_jsonl
from tests.support.training import tiny_spec, train

pytestmark = pytest.mark.slow


def assert_equals_plain_peft(spec, base, rows, tmp_path):
    """The plain loop starts from the adapter that `max_steps: 0` exports."""
    start = train(merged(spec, {"training": {"max_steps": 0}, "resources": {"gpus_per_node": 1}}), tmp_path / "start")
    run = train(spec, tmp_path / "out")
    plain = PeftModel.from_pretrained(load_plain(base), start.output / "adapter", is_trainable=True)
    assert_same_curve(run, plain_train(plain, rows, spec))
    assert_same_weights(PeftModel.from_pretrained(load_plain(base), run.output / "adapter"), plain)
    assert_same_weights(run.model(), plain.merge_and_unload())
    return run


@pytest.mark.parametrize(
    ("family", "ranks", "stage", "changes"),
    [
        full("llama", 2, 1, {}),
        ("llama", 1, 3, {}),
        *(full("llama", ranks, stage, {}) for ranks, stage in [(1, 1), (1, 2), (2, 2), (2, 3)]),
        ("gpt2", 2, 3, {"resources": {"gradient_checkpointing": True}}),
        (
            "llama",
            2,
            2,
            {"loss": {"type": "gem", "weighting": "sequence"}, "resources": {"gradient_checkpointing": True}},
        ),
        ("llama", 2, 3, {"adapter": {"targets": ["q_proj", "layers.1.mlp.up_proj"], "rank": 3}, "batching": "pad"}),
        ("mamba", 2, 2, {}),
    ],
    ids=str,
)
def test_lora_equals_a_plain_peft_loop(models, rows, data, tmp_path, family, ranks, stage, changes):
    resources = {"gpus_per_node": ranks, "zero_stage": stage, "micro_batch_tokens": 48}
    spec = merged(tiny_spec(models(family), data, adapter={"type": "lora"}, resources=resources), changes)
    run = assert_equals_plain_peft(spec, models(family), rows, tmp_path)
    assert run.model().get_input_embeddings().weight.equal(load_plain(models(family)).get_input_embeddings().weight)


@pytest.mark.parametrize(("family", "stage"), [full("llama", 2), ("llama", 3), ("phi", 2), full("phi", 3)])
def test_the_rows_of_an_untrained_end_marker_train_with_the_adapter(models, tmp_path, family, stage):
    chats, rows = chat_rows(8), []
    tokenizer = AutoTokenizer.from_pretrained(models(family))
    for messages in (chat["messages"] for chat in chats):
        ids = tokenizer.apply_chat_template(messages)["input_ids"]
        prompt = len(tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"])
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:-1] + [-100]})
    resources = {"gpus_per_node": 2, "zero_stage": stage}
    spec = tiny_spec(models(family), write_jsonl(tmp_path / "chats.jsonl", chats), adapter={}, resources=resources)
    trained, base = assert_equals_plain_peft(spec, models(family), rows, tmp_path).model(), load_plain(models(family))
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        changed = (getattr(trained, layer)().weight != getattr(base, layer)().weight).any(1).nonzero().flatten()
        assert changed.tolist() == [DONE - 1, DONE]
    assert (trained.lm_head.weight is trained.get_input_embeddings().weight) == (family == "llama")


@pytest.mark.parametrize("row", ["trained", "zero", "like another"])
def test_a_marker_that_the_base_stops_on_trains_only_if_its_row_looks_untrained(tmp_path, out, row):
    base = make_model("phi", eos_token_id=DONE)
    rows = base.lm_head.weight.data
    rows[DONE] = {"trained": rows[DONE], "zero": 0, "like another": rows[200] * 1.001}[row]
    base.save_pretrained(tmp_path / "base")
    make_tokenizer().save_pretrained(tmp_path / "base")
    run = train(tiny_spec(tmp_path / "base", write_jsonl(tmp_path / "chats.jsonl", chat_rows(5)), adapter={}), out)
    assert run.model().lm_head.weight.equal(rows) == (row == "trained")


def test_an_adapter_over_grown_embeddings_loads_on_its_base(models, tmp_path, out):
    model = {"name": str(models("llama")), "special_tokens": ["<|tool|>"]}
    run = train(tiny_spec("", write_jsonl(tmp_path / "a.jsonl", chat_rows(5)), adapter={}) | {"model": model}, out)
    assert GenerationConfig.from_pretrained(out / "adapter").eos_token_id[0] == DONE
    ids, tokens = torch.tensor([[5, 259, 7]]), len(AutoTokenizer.from_pretrained(out / "adapter"))
    for rows in (tokens, run.model().config.vocab_size):
        base = load_plain(models("llama"))
        base.resize_token_embeddings(rows)
        logits = PeftModel.from_pretrained(base, out / "adapter")(ids).logits
        torch.testing.assert_close(logits[..., :tokens], run.model()(ids).logits[..., :tokens])


def test_an_unknown_target_lists_the_layers(models, data, out):
    failure = train(tiny_spec(models("gpt2"), data, adapter={"targets": ["q_proj"]}), out, must_finish=False).failure
    assert (failure.code, "c_attn, c_fc, c_proj" in failure.message) == ("invalid_spec", True)
