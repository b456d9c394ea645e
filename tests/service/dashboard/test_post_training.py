"""Jobs on preferences and rewards: starting them, and reading what the real trainer writes for them."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect

from tests.service.dashboard.test_form import choose, upload
from tests.support.api import SPEC
from tests.support.browser import MARKUP, PlayedJob, button, field, legend, link, poll_now
from tests.support.rows import read_jsonl, write_jsonl
from tests.support.sweeps import as_lines
from tests.support.training import tiny_spec, train
from tuneyard.core import runs
from tuneyard.grading.intervals import share_interval

pytestmark = pytest.mark.slow

REWARDS = [
    {"type": "regex", "name": "letter", "pattern": "[a-z]"},
    {"type": "regex", "name": "digit", "pattern": "[0-9]", "weight": 0.5},
]
GRPO = {"type": "grpo", "rewards": REWARDS, "group_size": 3, "max_new_tokens": 4}
HELD_OUT = SPEC["data"] | {"eval_fraction": 0.25}


def percent(share):
    return f"{100 * share:.3g}%"


def figures(scope):
    return dict(zip(*(scope.locator(f".figures {tag}").all_text_contents() for tag in ("dt", "dd")), strict=True))


def replayed(api, key, run, **changes):
    job = PlayedJob(api, key, data=HELD_OUT, **changes)
    shutil.copytree(run.output, job.folder, dirs_exist_ok=True)
    job.publish(advanced=runs.Advanced(phase=runs.Phase.EXPORTING, progress=run.progress[-1]))
    job.end(run.outcome)
    return job


def ended(api, key, loss, last, exported, held_out, initial=0.5):
    """It took 30 steps, and exported the 10th. The figures are preference accuracies."""
    job = PlayedJob(api, key, name=loss, data=HELD_OUT, loss={"type": loss})
    job.write({runs.DATA_REPORT: json.dumps({"eval": {"preferences": held_out}})})
    scores = [
        runs.Scores(step=step, eval_loss=3, eval_objective=step / 100, eval_accuracy=0.1, eval_preference_accuracy=each)
        for step, each in ((0, initial), (10, exported), (30, last))
    ]
    summary = runs.Summary.of_evaluation(None, 1)
    summary.initial_eval, summary.exported_eval, summary.final_eval = scores
    summary.steps, summary.exported_step = 30, 10
    job.end(runs.Finished(summary=summary))
    return job


def test_a_dpo_jobs_pages_show_what_the_trainer_wrote(page, api, key, models, tmp_path):
    rows = [{"prompt": f"Say {number}", "chosen": "<b>Aye</b>", "rejected": "No" * number} for number in range(1, 9)]
    rows += [rows[0] | {"rejected": rows[0]["chosen"]}, *(rows[0] | {"rejected": each * 200} for each in "ab")]
    data = {"eval": str(write_jsonl(tmp_path / "held.jsonl", [row | {"prompt": "Well?"} for row in rows[:4]]))}
    pairs, loss = write_jsonl(tmp_path / "pairs.jsonl", rows), {"type": "dpo"}
    run = train(
        tiny_spec(models("llama"), pairs, loss=loss, evaluation={"graders": []})
        | {"data": data | {"train": str(pairs)}},
        tmp_path / "out",
    )
    job, exported, last = replayed(api, key, run, loss=loss), run.summary.exported_eval, run.rows()[-1]
    page.goto(job.link)
    accuracy = exported.eval_preference_accuracy
    lead = page.get_by_role("region", name="Preference accuracy")
    expect(lead).to_contain_text(" to ".join(map(percent, share_interval(accuracy, 4))) + " · 4 held-out pairs")
    expect(page.locator("figcaption").first).to_have_text("Preference accuracy")
    expect(legend(page, "Preference accuracy")).to_have_text(
        ["2", *map(percent, (last["preference_accuracy"], accuracy))]
    )
    expect(legend(page, "Margin")).to_have_text(["2", f"{last['margin']:.4g}", f"{exported.eval_margin:.4g}"])
    field(page, "Logarithmic").check()
    expect(legend(page, "Reward of the rejected answers").last).to_have_text(f"{exported.eval_rejected_reward:.4g}")
    expect(page.get_by_text("Token accuracy")).to_have_count(0)
    expect(link(page, "Rollouts")).to_have_count(0)

    link(page, "Data").click()
    expect(page.locator(".preview .badge")).to_have_text(["Chosen", "Rejected"] * 3)
    expect(page.locator(".answers").first.locator("mark")).to_have_text(["<b>Aye</b><|done|>", "No<|done|>"])
    counts = {"Pairs": "8", "Chosen is the longer": "4 (50%)", "Dropped as identical": "1", "Dropped as too long": "2"}
    counts["Dropped for different prompts"] = "0"
    assert figures(page.get_by_role("region", name="Training data")).items() >= counts.items()


def test_a_grpo_jobs_pages_show_what_the_trainer_wrote(page, api, key, models, tmp_path):
    rows = [{"prompt": f"<b>Say</b> {number}", "response": "it"} for number in range(8)]
    spec = tiny_spec(models("llama"), write_jsonl(tmp_path / "a.jsonl", rows), loss=GRPO, training={"batch_size": 3})
    spec["data"]["eval_fraction"] = 0.25
    run = train(spec, tmp_path / "out")
    job, last, reward = replayed(api, key, run, loss=GRPO), run.rows()[-1], run.summary.scores["reward"].model
    page.goto(f"{job.link}/curves")
    expect(page.locator(".score h3")).to_have_text(["rewardletter + 0.5 × digit", "letter", "digit"])  # noqa: RUF001
    expect(legend(page, "Reward")).to_have_text(["2", f"{last['reward']:.4g}", f"{reward:.4g}"])
    expect(legend(page, "Score: digit").nth(1)).to_have_text(percent(last["reward_digit"]))
    titles = ["Reward", "Score: digit", "Score: letter", "Tokens in an answer", "Answers that were cut off"]
    titles += ["Groups with no signal", "Loss", "Learning rate", "Gradient norm", "Entropy"]
    assert page.locator("figcaption").all_text_contents()[: len(titles)] == titles
    assert figures(page.locator(".standing"))["Held-out reward of the export"] == f"{reward:.4g}"

    link(page, "Rollouts").click()
    group = read_jsonl(run.output / runs.ROLLOUTS)[-1]
    expect(page.locator(".rollout-prompt p")).to_have_text([group["prompt"], "it"])
    rewards = sorted((each["reward"] for each in group["answers"]), reverse=True)
    expect(page.locator(".rollouts strong")).to_have_text([f"Reward {each:g}" for each in rewards])
    link(page, "Data").click()
    expect(page.locator(".preview pre").first).to_have_text(re.compile(r"<b>Say</b>.*assistant\n$", re.DOTALL))
    expect(page.locator("mark")).to_have_count(0)
    link(page, "Evaluate on other data").click()
    expect(field(page, "evaluation.graders.1.pattern")).to_have_value("[0-9]")
    page.goto("/#/jobs")
    expect(page.locator("tbody td:nth-child(7) strong")).to_have_text(f"{reward:.4g}")


def test_rollouts_follow_a_running_job_until_a_step_is_chosen(page, api, key):
    job = PlayedJob(api, key, data=HELD_OUT, loss=GRPO)

    def sample(step, *rewards):
        answers = [
            {"answer": f"{MARKUP} {reward}", "reward": reward, "scores": {"letter": reward}, "tokens": 4}
            | {"advantage": (reward or 1) - 1, "error": None if reward else "Too slow.", "finish_reason": "length"}
            for reward in rewards
        ]
        job.append(runs.ROLLOUTS, as_lines([{"step": step, "prompt": MARKUP, "expected": None, "answers": answers}]))
        job.take_steps([{"step": step, "loss": 0, "reward": 1}], reward=1, eval_reward=step / 4)
        poll_now(page)

    page.goto(f"{job.link}/rollouts")
    expect(page.get_by_text("No rollouts")).to_be_visible()
    sample(1, None, -0.5, 2.5)
    answers = page.get_by_role("list", name="Answers")
    expect(answers.locator("p")).to_have_text([f"{MARKUP} {each}" for each in (2.5, -0.5, None)])
    expect(answers.locator("li")).to_contain_text(["Advantage +1.5Cut off", "Advantage \u22121.5", "Too slow."])
    sample(2, 1, 1)
    expect(page.get_by_text("this group has no signal")).to_be_visible()
    button(page, "Earlier").click()
    sample(3, 1, 1)
    job.append(runs.ROLLOUTS, '{"step": 4, "pro')
    expect(page.get_by_text("1 of 3 groups")).to_be_visible()
    page.reload()
    expect(page.get_by_text("Prompt at step 1")).to_be_visible()
    expect(page.locator(".standing")).to_contain_text("Held-out reward0.75Last training reward1")
    page.goto("/#/jobs")
    expect(page.locator("tbody td:nth-child(n + 5)")).to_contain_text(["1reward", "\u2013", "0.75reward"])


def test_a_preference_accuracy_is_the_exports_and_is_held_against_what_it_has_to_beat(page, api, key):
    jobs = {
        ("50%", "70%", "Better than chance"): ended(api, key, "dpo", 0.4, 0.7, {"pairs": 100}),
        ("65%", "70%", "Within the noise"): ended(api, key, "simpo", 0.9, 0.7, {"pairs": 100}, initial=0.65),
        ("90%", "80%", "Worse than guessing"): ended(api, key, "kto", 1, 0.8, {"desirable": 10, "undesirable": 90}),
    }
    for (rival, tuned, verdict), job in jobs.items():
        page.goto(f"{job.link}/spec")
        lead = page.get_by_role("region", name="Preference accuracy")
        expect(lead.locator(".badge")).to_have_text(verdict)
        expect(lead.locator("dd:has(.bar) strong")).to_have_text([rival, tuned])
    page.goto("/#/jobs")
    expect(page.locator("tbody td:nth-child(6)")).to_have_text(["0.1at step 10"] * 3)
    expect(page.locator("tbody td:nth-child(7) strong")).to_have_text(["80%", "70%", "70%"])
    page.goto("/#/compare?" + "&".join(f"job={job.id}" for job in jobs.values()))
    results = page.get_by_role("group", name="Results by job")
    expect(results.locator("tr > :nth-child(3)")).to_have_text(["Held-out preference accuracy", "70%", "70%", "80%"])
    expect(results).not_to_contain_text("token accuracy")


def test_the_form_maps_and_previews_each_kind_of_data_and_names_the_loss_that_fits(page):
    page.goto("/#/new")
    choose(page, "dpo")
    expect(field(page, "loss.sft_weight")).to_be_visible()
    upload(page, f"Ask\tGood\tBad\na\t{MARKUP}\tc\n".encode(), "a.tsv")
    for part, column in {"prompt": "Ask", "chosen": "Good", "rejected": "Bad"}.items():
        field(page, f"Column for data.columns.{part}").select_option(column)
    example = page.get_by_role("region", name="Preview").locator("dl > *")
    expect(example).to_have_text(["User", "a", "Chosen", MARKUP, "Rejected", "c"])
    expect(page.get_by_text("The spec is valid")).to_be_visible()

    button(page, "Start over").click()
    choose(page, "orpo")
    upload(page, b"prompt,response,label\na,b,false\n")
    expect(field(page, "data.train")).to_have_accessible_description(re.compile('line 2: .* the loss "kto" takes'))
    expect(page.get_by_text("The spec is valid")).to_have_count(0)
    choose(page, "kto")
    expect(example).to_have_text(["User", "a", "Undesirable", "b"])
    choose(page, "grpo")
    upload(page, b"question,answer\na,b\n")
    expect(example).to_have_text(["User", "a", "Expected", "b"])


def test_a_finished_job_starts_one_on_weighted_rewards_from_its_model(page, api, key):
    adapter = {"type": "lora", "rank": 4, "dropout": 0.1}
    first = PlayedJob(api, key, name="first", adapter=adapter, data=SPEC["data"] | {"system": "Be brief."})
    action = link(page, "Tune on preferences or rewards")
    page.goto(first.link)
    expect(button(page, "Pause")).to_be_visible()
    expect(action).to_have_count(0)
    first.write({"model/config.json": "{}"})
    first.end()
    poll_now(page)
    action.click()
    expect(page.locator(".preset strong")).to_have_text(["dpo", "simpo", "orpo", "kto", "grpo"])
    choose(page, "grpo")
    upload(page)
    button(page, "Add to loss.rewards").click()
    field(page, "loss.rewards.1.weight").fill("0.25")
    page.get_by_role("combobox", name="loss.rewards.1", exact=True).select_option(label="regex")
    field(page, "loss.rewards.1.pattern").fill("^b")
    field(page, "loss.variant").select_option(label="dapo")
    page.get_by_role("group", name="Loss", exact=True).get_by_role("button", name="more").last.click()
    masks = field(page, "loss.mask_cut_off")
    expect(masks.locator("option:checked")).to_have_text("as in dapo (default)")
    masks.select_option(label="false")
    button(page, "Start the job").click()
    expect(link(page, "Rollouts")).to_be_visible()
    spec = api.call("GET", "/jobs", key).json()["data"][0]["spec"]
    assert (spec["name"], spec["model"], spec["data"]["system"]) == ("first-grpo", f"job:{first.id}", "Be brief.")
    assert (spec["loss"]["resample"], spec["loss"]["mask_cut_off"]) == (3, False)
    assert (spec["adapter"]["rank"], spec["adapter"]["dropout"]) == (4, 0)
    assert [(each["type"], each["weight"]) for each in spec["loss"]["rewards"]] == [("exact_match", 1), ("regex", 0.25)]
