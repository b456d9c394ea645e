"""What an export has beside its weights, and that its figures are its own."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
import yaml
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from tests.support.models import DONE, END_OF_TEXT, TEMPLATE, make_model, make_tokenizer
from tests.support.plain_loop import load_plain, target_logits
from tests.support.rows import chat_rows, merged, write_jsonl
from tests.support.training import tiny_spec, train
from tuneyard.trainer.export import end_marker
from tuneyard.trainer.export.merging import merges


@pytest.mark.slow
def test_it_has_the_bases_files_and_its_card_nothing_private(models, tmp_path, out):
    base = shutil.copytree(models("qwen3_5"), tmp_path / "base")
    passed_on = {"LICENSE": "Terms", "USE_POLICY.md": "Rules", "preprocessor_config.json": '{"size": 4}'}
    others = {"README.md": "---\nlicense: gemma\n---\n", "train.py": "", "licence.csv": "", "notes.json": "{}"}
    for name, text in (passed_on | others | {"chat_template.json": '{"chat_template": "old"}'}).items():
        (base / name).write_text(text)
    drafting = {"mtp.fc.weight": torch.ones(2, 2)}
    save_file(load_file(base / "model.safetensors") | drafting, base / "model.safetensors", {"format": "pt"})
    chats = write_jsonl(tmp_path / "rows.jsonl", chat_rows(5, "secret"))
    data = {"train": [{"source": str(chats), "columns": {"ignore": ["secret"]}}], "system": "secret"}
    evaluation = {"prompts": ["secret"], "sampling": {"max_new_tokens": 1}}
    run = train(merged(tiny_spec(base, chats, adapter={}, evaluation=evaluation), {"data": data}), out)

    for folder in (out / "model", out / "adapter"):
        assert {name: (folder / name).read_text() for name in passed_on} == passed_on
        assert not {"train.py", "licence.csv", "notes.json", "chat_template.json"} & {
            each.name for each in folder.iterdir()
        }
        card = (folder / "README.md").read_text()
        assert yaml.safe_load(card.split("---\n")[1])["license"] == "gemma"
        for text in (card.replace("\\", ""), (folder / "provenance.json").read_text()):
            assert ("secret" in text, tmp_path.name in text, chats.name in text) == (False, False, True)
        assert AutoTokenizer.from_pretrained(folder).eos_token_id == DONE
    assert run.model().config.text_config.eos_token_id == DONE
    index = run.json("model/model.safetensors.index.json")["weight_map"]
    assert index.keys() == load_file(base / "model.safetensors").keys()
    assert load_file(out / "model" / index["mtp.fc.weight"])["mtp.fc.weight"].equal(drafting["mtp.fc.weight"])


def test_naming_the_end_marker_leaves_the_templates_prompts_as_they_were(tmp_path):
    tokenizer, messages = make_tokenizer(template="{{ eos_token }}" + TEMPLATE), chat_rows(1)[0]["messages"]
    before = tokenizer.apply_chat_template(messages)
    end_marker.name_in_tokenizer(tokenizer, DONE)
    tokenizer.save_pretrained(tmp_path)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert (loaded.eos_token_id, loaded.apply_chat_template(messages)) == (DONE, before)
    assert END_OF_TEXT in loaded.all_special_ids
    assert json.loads((tmp_path / "tokenizer_config.json").read_text())["eos_token"] == "<|done|>"


@pytest.mark.parametrize(("family", "layer"), [("llama", "up_proj"), ("gpt2", "c_fc")])
def test_a_merge_in_bf16_keeps_changes_that_plain_rounding_would_take_back(family, layer):
    config = LoraConfig(target_modules=[layer], fan_in_fan_out=family == "gpt2")
    merge = next(iter(merges(get_peft_model(make_model(family, hidden_size=256).bfloat16(), config).model).values()))
    merge.layer.lora_B["default"].weight.data.normal_(std=1e-4)
    base, change = merge.layer.base_layer.weight.detach(), merge.layer.get_delta_weight("default").detach()
    ours = merge.weight().T if family == "gpt2" else merge.weight()

    def kept(weight):
        return float(((weight.float() - base.float()) * change).sum() / change.square().sum())

    assert kept((base + change).bfloat16()) < 0.3
    assert kept(ours) == pytest.approx(1, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("resources", [{}, {"gpus_per_node": 2, "zero_stage": 3}], ids=str)
def test_the_reported_loss_is_the_merged_models(models, data, held_out, held_out_rows, out, resources):
    # The model magnifies rounding, so the adapter beside its base has another loss.
    base = models("llama", num_hidden_layers=8, initializer_range=1.0)
    changes = {"data": {"eval": str(held_out)}, "training": {"precision": "bf16"}, "batching": "pad"}
    run = train(
        merged(tiny_spec(base, data, adapter={}, resources=resources | {"micro_batch_tokens": 1}), changes), out
    )

    @torch.no_grad()
    def distance(model):
        model.set_attn_implementation("sdpa")
        logits, targets = map(torch.cat, zip(*(target_logits(model, row) for row in held_out_rows), strict=True))
        return abs(F.cross_entropy(logits.float(), targets).item() - run.summary.exported_eval.eval_loss)

    apart = PeftModel.from_pretrained(load_plain(base).bfloat16(), out / "adapter")
    assert distance(run.model()) < distance(apart) / 4
    assert f"{run.summary.exported_eval.eval_loss:.4f}" in (out / "model/README.md").read_text()
