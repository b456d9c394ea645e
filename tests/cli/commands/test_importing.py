"""`tuneyard init --from`."""

import dataclasses
import json
import random
from pathlib import Path

import pytest
import yaml

from tuneyard.cli.importing.config import ConfigError
from tuneyard.cli.importing.converting import convert
from tuneyard.cli.importing.draft import Options
from tuneyard.cli.importing.writing import spec_text
from tuneyard.cli.specs.spec_files import load_spec
from tuneyard.core.spec.other_trainers import RENAMED
from tuneyard.core.spec.parsing import SpecError, known_keys, parse_spec, parse_yaml

CHAT = json.dumps({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]})
AXOLOTL = {"base_model": "a/b", "learning_rate": 1e-4, "datasets": [{"path": "a/rows", "type": "chat_template"}]}
FACTORY = {"model_name_or_path": "a/b", "stage": "sft", "dataset": "a/rows", "dataset_dir": "ONLINE"}
TRL = {"model_name_or_path": "a/b", "dataset_name": "a/rows"}
GRPO = TRL | {"reward_funcs": ["accuracy_reward"]}
LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8}


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content if isinstance(content, str) else yaml.safe_dump(content), encoding="utf-8")
    return path


def converted(config, name="run.yaml", **options):
    return convert(Options(Path(write(name, config)), Path(), **options))


def values(draft, keys):
    """As the written spec has them, with its defaults."""
    spec = parse_spec(parse_yaml(spec_text(draft))).model_dump(exclude_none=True)

    def at(key):
        value = spec
        for part in key.split("."):
            value = value and value.get(part)
        return value

    return {key: at(key) for key in keys}


def test_an_axolotl_run_becomes_a_spec_that_finds_its_files(tuneyard):
    write("project/data/tickets.jsonl", CHAT)
    config = """
        base_model: acme/base
        load_in_4bit: true
        load_in_8bit: false
        adapter: qlora
        lora_r: 16
        lora_alpha: 32
        lora_target_linear: true
        lora_model_dir:
        peft_use_dora: true
        datasets:
          - {path: data/tickets.jsonl, type: chat_template, field_messages: turns, drop_system_message: true}
          - {path: acme/answers, name: en, split: "train[:500]", type: alpaca}
        val_set_size: 0.05
        sequence_len: 4096
        micro_batch_size: 2
        gradient_accumulation_steps: 4
        num_epochs: 1
        num_epochs: 2
        learning_rate: 2e-4
        warmup_steps: 10
        hub_token: hf_never_to_be_shown
        special_tokens: {pad_token: <pad>, additional_special_tokens: [<ticket>]}
    """
    path = write("project/configs/run.yml", config)
    shown = tuneyard("init", "--from", path, "--gpus", "4", "--output", "specs/s.yaml").stdout
    file = load_spec(Path("specs/s.yaml"), [])
    local, hub = file.spec.data.train
    assert (file.paths[local.source], local.columns.messages) == (Path("project/data/tickets.jsonl").resolve(), "turns")
    assert (hub.source.dataset, hub.source.config, hub.source.split, hub.max_examples) == (
        "acme/answers",
        "en",
        "train",
        500,
    )
    training, adapter = file.spec.training, file.spec.adapter
    assert (training.batch_size, training.epochs, training.learning_rate, training.warmup_steps) == (32, 2, 2e-4, 10)
    assert (adapter.rank, adapter.alpha, adapter.base_bits, adapter.targets) == (16, 32, 4, "all")
    assert (file.spec.model.special_tokens, file.spec.resources.gpus_per_node) == (["<ticket>"], 4)
    for text in (shown, Path("specs/s.yaml").read_text()):
        lost, unneeded = text.split("only speed")
        assert all(key in lost for key in ("peft_use_dora", "datasets.0.drop_system_message", "datasets.1.type"))
        assert ("hub_token" in unneeded, "hf_never" in text, "load_in_8bit" in text) == (True, False, False)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (AXOLOTL, {"epochs": 1, "batch_size": 1, "schedule": "cosine", "warmup_ratio": 0.03, "max_length": 512}),
        (FACTORY, {"epochs": 3, "batch_size": 8, "schedule": "linear", "warmup_ratio": 0, "max_length": 2048}),
        (FACTORY | {"lora_rank": 32}, {"learning_rate": 5e-5, "adapter.alpha": 64, "adapter.targets": "all"}),
        (FACTORY | {"finetuning_type": "full"}, {"adapter": None}),
        (FACTORY | {"quantization_bit": 4}, {"adapter.base_bits": 4}),
        (TRL, {"epochs": 3, "batch_size": 8, "learning_rate": 2e-5, "max_length": 1024, "adapter": None}),
        (TRL | {"max_length": None, "max_steps": -1}, {"max_length": None, "max_steps": None}),
        (
            TRL | {"use_peft": True},
            {"adapter.rank": 16, "adapter.dropout": 0.05, "adapter.targets": ["q_proj", "v_proj"]},
        ),
        (TRL | {"lr_scheduler_type": "constant", "warmup_steps": 50}, {"warmup_ratio": 0, "warmup_steps": None}),
        (TRL | {"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 50}, {"warmup_steps": 50}),
        (TRL | {"warmup_steps": 0.1}, {"warmup_ratio": 0.1, "warmup_steps": None}),
        (TRL | {"warmup_steps": 0, "warmup_ratio": 0.2}, {"warmup_ratio": 0.2, "warmup_steps": None}),
        (TRL | {"optim": "lion_32bit"}, {"optimizer": "lion", "betas": [0.9, 0.999]}),
        (TRL | {"max_steps": 40, "save_steps": 0.25}, {"checkpoint.every_steps": 10}),
        (TRL | {"eval_strategy": "steps", "eval_steps": 5}, {"data.eval": [{"dataset": "a/rows", "split": "test"}]}),
        (TRL | {"eval_strategy": False, "eval_steps": 5}, {"data.eval": None, "evaluation.every_steps": None}),
        # Batches.
        (TRL | {"num_processes": 4, "gradient_accumulation_steps": 2}, {"batch_size": 64}),
        (TRL | {"accelerate_config": "zero3", "per_device_train_batch_size": 1}, {"batch_size": 8}),
        (TRL | {"num_processes": 16, "num_machines": 2}, {"batch_size": 128, "resources.nodes": 2}),
        (AXOLOTL | {"dp_shard_size": 2, "tensor_parallel_size": 2}, {"batch_size": 2, "resources.gpus_per_node": 4}),
        (FACTORY | {"stage": "pt", "cutoff_len": 256}, {"batch_size": 8, "data.text_mode": "blocks"}),
        # Preferences.
        (TRL | {"loss_type": "ipo", "use_peft": True}, {"loss.variant": "ipo", "learning_rate": 1e-6}),
        (TRL | {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.3]}, {"loss.sft_weight": 0.3}),
        (TRL | {"label_smoothing": 0.1}, {"loss.type": "dpo", "loss.label_smoothing": 0}),
        (FACTORY | {"stage": "dpo", "dpo_label_smoothing": 0.1}, {"loss.label_smoothing": 0.1}),
        (TRL | {"loss_type": "simpo"}, {"loss.beta": 0.1, "loss.gamma": 0.5, "loss.sft_weight": 1}),
        (TRL | {"beta": 2.5, "gamma_beta_ratio": 0.4}, {"loss.type": "simpo", "loss.gamma": 1, "loss.sft_weight": 0}),
        (FACTORY | {"stage": "dpo", "pref_loss": "simpo"}, {"loss.beta": 0.1, "loss.gamma": 0.5, "loss.sft_weight": 0}),
        (AXOLOTL | {"rl": "simpo", "rl_beta": 2, "cpo_alpha": 0}, {"loss.beta": 2, "loss.sft_weight": 0}),
        (AXOLOTL | {"rl": "orpo", "orpo_alpha": 0.3}, {"loss.type": "orpo", "loss.beta": 0.3}),
        (TRL | {"beta": 0.2, "output_dir": "sft-then-orpo"}, {"loss.type": "orpo", "loss.beta": 0.2}),
        (TRL | {"undesirable_weight": 2}, {"loss.type": "kto", "loss.undesirable_weight": 2, "data.shuffle": False}),
        (FACTORY | {"stage": "kto", "kto_chosen_weight": 3}, {"loss.desirable_weight": 3}),
        # Rewards.
        (GRPO, {"batch_size": 1, "loss.group_size": 8, "loss.clip": [0.2, 0.2], "max_length": None}),
        (GRPO | {"num_generations": 4, "gradient_accumulation_steps": 3, "num_processes": 2}, {"batch_size": 12}),
        (GRPO | {"loss_type": "dapo"}, {"loss.normalization": "token", "loss.resample": 0, "loss.mask_cut_off": False}),
        (
            GRPO | {"loss_type": "grpo", "scale_rewards": False},
            {"loss.normalization": "sequence", "loss.scale_rewards": "none"},
        ),
        (
            AXOLOTL
            | {"rl": "grpo", "micro_batch_size": 12}
            | {"trl": {"num_generations": 4, "beta": 0.04, "reward_funcs": ["trl.rewards.accuracy_reward"]}},
            {"batch_size": 3, "loss.beta": 0.04, "max_length": None},
        ),
    ],
)
def test_a_run_keeps_its_settings_and_its_tools_defaults(config, expected):
    def full(key):
        return key if "." in key or key == "adapter" else f"{'data' if key == 'max_length' else 'training'}.{key}"

    expected = {full(key): value for key, value in expected.items()}
    assert values(converted(config), expected) == expected


def test_a_packed_batch_is_listed_until_the_examples_length_is_known():
    config = AXOLOTL | {"sample_packing": True, "sequence_len": 2048, "micro_batch_size": 2}
    unknown, known = converted(config), converted(config, gpus=2, example_tokens=128)
    assert (unknown.values["training.batch_size"], list(unknown.lost)) == (2, ["sample_packing"])
    assert (known.values["training.batch_size"], known.lost) == (64, {})
    assert [any("--gpus" in note for note in each.notes) for each in (unknown, known)] == [True, False]


@pytest.mark.parametrize(
    ("row", "more", "targets"),
    [
        (CHAT, {}, "all"),
        (CHAT, {"assistant_only_loss": True}, "assistant"),
        ('{"prompt": [], "completion": []}', {}, "assistant"),
    ],
)
def test_trl_trains_on_all_of_a_chat_unless_it_is_told_otherwise(row, more, targets):
    write("rows/train.jsonl", row)
    write("rows/test.jsonl", row)
    draft = converted(TRL | {"dataset_name": "rows", "eval_strategy": "epoch"} | more)
    expected = {"data.train_on": targets, "data.train": "./rows/train.jsonl", "data.eval": "./rows/test.jsonl"}
    assert values(draft, expected) == expected


def test_llama_factorys_datasets_are_looked_up():
    info = {
        "tickets": {
            "file_name": "t.json",
            "columns": {"prompt": "ask", "query": "body", "response": "say", "images": "i"},
        },
        "chats": {"hf_hub_url": "a/chats", "subset": "en", "formatting": "sharegpt", "tags": {"user_tag": "customer"}},
        "unused": {"script_url": "x"},
    }
    write("project/data/dataset_info.json", json.dumps(info))
    write("project/data/t.json", "[]")
    config = {"model_name_or_path": "a/b", "dataset": "tickets, chats", "max_samples": 100}
    draft = converted(config, "project/examples/run.yaml")
    assert draft.values["data.train"] == [
        {
            "source": "./project/data/t.json",
            "columns": {"prompt": "ask", "input": "body", "response": "say"},
            "max_examples": 100,
        },
        {
            "source": {"dataset": "a/chats", "config": "en"},
            "columns": {"messages": "conversations"},
            "max_examples": 100,
        },
    ]
    assert sorted(draft.lost) == ["dataset_info.json: chats.tags.user_tag", "dataset_info.json: tickets.columns.images"]


@pytest.mark.parametrize(
    ("config", "blank"),
    [
        (TRL | {"reward_funcs": ["accuracy_reward", "mine.tidy"]}, "loss.rewards.1"),
        (GRPO | {"per_device_train_batch_size": 4}, "training.batch_size"),
        (GRPO | {"loss_type": "cispo"}, "loss.normalization"),
        (TRL | {"loss_type": "hinge"}, "loss.variant"),
        (FACTORY | {"adapter_name_or_path": "saves/first"}, "model"),
        (FACTORY | {"dataset_dir": "absent"}, "data.train.0"),
        (AXOLOTL | LORA | {"lora_target_modules": r"layers\.\d+\.q_proj"}, "adapter.targets"),
        (AXOLOTL | {"datasets": [{"path": "a/b"}, {"path": "a/c", "data_files": "part.json"}]}, "data.train.1"),
        (AXOLOTL | {"test_datasets": [{"path": "a/rows", "split": "train[90%:]"}]}, "data.eval.0"),
    ],
)
def test_a_spec_does_not_run_with_a_guess_in_place_of_what_is_missing(tuneyard, config, blank):
    shown = tuneyard("init", "--from", write("run.yaml", config)).stdout
    with pytest.raises(SpecError) as caught:
        load_spec(Path("spec.yaml"), [])
    assert f"Fill in {blank}, then" in shown
    assert caught.value.problems[0].field.startswith(blank)


def test_what_a_spec_refuses_is_listed_with_the_reason():
    draft = converted(AXOLOTL | LORA | {"rl": "dpo", "lora_dropout": 0.1, "load_best_model_at_end": True})
    assert ("noise" in draft.lost["lora_dropout"], "evaluation data" in draft.lost["load_best_model_at_end"]) == (
        True,
        True,
    )
    assert values(draft, ["adapter.dropout"]) == {"adapter.dropout": 0}


@pytest.mark.parametrize(
    ("config", "words", "cause"),
    [
        (TRL | {"beta": 0.1}, [], "tuneyard init dpo --from"),
        (TRL | {"cpo_alpha": 1}, [], "CPO"),
        (FACTORY | {"stage": "ppo"}, [], "stage: ppo"),
        (FACTORY | {"do_train": False}, [], "trains nothing"),
        (AXOLOTL | {"rl": "kto"}, ["dpo"], "method is kto"),
        (AXOLOTL | {"micro_batch_size": "auto"}, [], "micro_batch_size should be a whole number"),
        (AXOLOTL | {"context_parallel_size": 2}, ["--gpus", "3"], "multiple"),
        ({"distributed_type": "FSDP", "num_processes": 8}, [], "only launches"),
        ({"model": "a/b", "data": {"train": "a.csv"}}, [], "no configuration"),
        ("trl sft --model_name_or_path a/b", [], "keys with values"),
        ("a: [", [], "not valid YAML"),
    ],
)
def test_what_cannot_be_converted_is_refused_and_nothing_is_written(tuneyard, config, words, cause):
    assert cause in tuneyard("init", *words, "--from", write("run.yaml", config), status=1).stderr
    assert not Path("spec.yaml").exists()


def test_the_command_line_names_the_method_the_model_and_the_data(tuneyard):
    words = ["--model", "job:job-0123456789abcdef", "--data", write("my pairs.csv", "")]
    tuneyard("init", "orpo", "--from", write("run.json", json.dumps(TRL | {"beta": 0.3}, indent="\t")), *words)
    spec = load_spec(Path("spec.yaml"), []).spec
    assert (spec.loss.type, spec.loss.beta, spec.model, spec.data.train) == ("orpo", 0.3, words[1], "./my pairs.csv")


def test_text_stays_text_and_any_value_gives_a_spec_or_a_clear_error():
    odd = "1e5\npriority: 9 #\u2028\x1b[0m😀"
    draft = converted(TRL | {"run_name": odd, odd: 1})
    assert (values(draft, ["name", "priority"]), list(draft.lost)) == ({"name": odd, "priority": 0}, [odd])

    chance, keys = random.Random(0), sorted({key for names in RENAMED.values() for key in " ".join(names).split()})
    keys += ["datasets", "trl", "dataset", "loss_type", "reward_funcs", "bf16", "dataset_mixer", "num_processes", "rl"]
    choices = [0, -1, 2, 0.5, 1e30, float("nan"), True, "", odd, "\0", "x" * 300, [], [1], [{}], {"a": None}, "no"]
    for _ in range(400):
        config = chance.choice([AXOLOTL | LORA, FACTORY, TRL, GRPO])
        try:
            draft = converted(config | {chance.choice(keys): chance.choice(choices) for _ in range(2)})
        except ConfigError:
            continue
        assert draft.blanks() or parse_spec(parse_yaml(spec_text(draft))) == parse_spec(draft.document())


def test_the_table_names_only_keys_of_the_spec():
    assert set(RENAMED) <= {".".join(key) for key in known_keys()}


@pytest.mark.full
@pytest.mark.parametrize("method", ["cross_entropy", "dpo", "kto", "grpo"])
def test_trls_defaults_are_those_of_its_release(method):
    """Spelling them all out changes nothing."""
    import trl

    names = {"cross_entropy": "SFTConfig", "dpo": "DPOConfig", "kto": "KTOConfig", "grpo": "GRPOConfig"}
    fields = (*dataclasses.fields(getattr(trl, names[method])), *dataclasses.fields(trl.ModelConfig))
    defaults = {each.name: each.default for each in fields if type(each.default) in (int, float, str)}
    defaults = {key: value for key, value in defaults.items() if key != "save_steps"}
    config = (GRPO if method == "grpo" else TRL) | {"use_peft": True}
    short, long = (parse_spec(converted(each, method=method).document()) for each in (config, defaults | config))
    assert short == long
