"""The reference for preference runs: one answer at a time, beside a frozen copy of the model. No trainer code."""

import copy
import random

import torch
import torch.nn.functional as F

from tests.support.models import DONE, make_tokenizer
from tests.support.plain_loop import plain_train


def _words(rng, most):
    return " ".join(rng.choice(["aye", "no", "sea", "rum", "a", "gull"]) for _ in range(rng.randint(1, most)))


def pair_rows(count, seed=0):
    """The rejected answer often begins as the chosen one does."""
    rng = random.Random(seed)
    rows = [{"prompt": _words(rng, 5), "chosen": _words(rng, 4)} for _ in range(count)]
    return [row | {"rejected": f"{row['chosen'][: rng.randrange(4)]}!{_words(rng, 3)}"} for row in rows]


def labelled_rows(count, seed=0):
    rng = random.Random(seed)
    return [{"prompt": _words(rng, 5), "completion": _words(rng, 4), "label": each % 2 == 0} for each in range(count)]


def rows_for(loss, count, seed=0):
    return (labelled_rows if loss["type"] == "kto" else pair_rows)(count, seed)


class PlainPreferences:
    """Called with a batch, it gives the loss, and keeps the `figures`."""

    def __init__(self, model, loss, max_length=None):
        self.model, self.reference, self.loss = model, copy.deepcopy(model).requires_grad_(False), loss
        self.tokenizer, self.max_length = make_tokenizer(), max_length
        self.figures = []

    def scored(self, model, prompt, answer):
        """The log-probability of each of the answer's tokens, and of its end marker."""
        asked = self.tokenizer.encode(f"<|turn|>user\n{prompt}<|done|>\n<|turn|>assistant\n")
        ids = torch.tensor([*asked, *self.tokenizer.encode(answer), DONE][: self.max_length])
        logits = model.eval()(input_ids=ids[None], use_cache=False).logits[0, len(asked) - 1 : -1]
        return -F.cross_entropy(logits, ids[len(asked) :], reduction="none").double()

    def ratio(self, prompt, answer):
        return (self.scored(self.model, prompt, answer) - self.scored(self.reference, prompt, answer)).sum()

    def __call__(self, batch):
        return self._kto(batch) if self.loss["type"] == "kto" else self._pairs(batch)

    def _pairs(self, batch):
        loss, kind = self.loss, self.loss["type"]
        beta, smoothing = loss.get("beta", 2 if kind == "simpo" else 0.1), loss.get("label_smoothing", 0)
        terms, rewards, chosen_tokens = [], [], []
        for row in batch:
            good, bad = (self.scored(self.model, row["prompt"], row[side]) for side in ("chosen", "rejected"))
            chosen_tokens.append(good)
            scores = [good.mean(), bad.mean()]
            if kind == "dpo":
                scores = [self.ratio(row["prompt"], row[side]) for side in ("chosen", "rejected")]
            rewards.append([beta * each.item() for each in scores])
            if kind == "orpo":
                odds = [each.exp() / (1 - each.exp()) for each in scores]
                terms.append(beta * torch.log(1 + odds[1] / odds[0]))
            elif loss.get("variant") == "ipo":
                terms.append((scores[0] / len(good) - scores[1] / len(bad) - 0.5 / beta) ** 2)
            else:
                z = beta * (scores[0] - scores[1]) - (loss.get("gamma", 1) if kind == "simpo" else 0)
                terms.append((1 - smoothing) * F.softplus(-z) + smoothing * F.softplus(z))
        chosen, rejected = torch.tensor(rewards).T
        accuracy = _wins(chosen - rejected)
        self._keep(chosen, rejected, preference_accuracy=accuracy)
        supervised = 1 if kind == "orpo" else loss.get("sft_weight", 0)
        return torch.stack(terms).mean() - supervised * torch.cat(chosen_tokens).mean()

    def _kto(self, batch):
        beta, kl = self.loss.get("beta", 0.1), 0
        if len(batch) > 1:
            others = [self.ratio(row["prompt"], batch[at - 1]["completion"]).item() for at, row in enumerate(batch)]
            kl = max(0, sum(others) / len(others))
        ratios = torch.stack([self.ratio(row["prompt"], row["completion"]) for row in batch])
        labels = torch.tensor([row["label"] for row in batch])
        good = self.loss.get("desirable_weight", 1) * (1 - torch.sigmoid(beta * (ratios[labels] - kl)))
        bad = self.loss.get("undesirable_weight", 1) * (1 - torch.sigmoid(beta * (kl - ratios[~labels])))
        accuracy = _wins(torch.where(labels, ratios - kl, kl - ratios))
        self._keep(beta * ratios[labels], beta * ratios[~labels], preference_accuracy=accuracy, kl=kl)
        return (good.sum() + bad.sum()) / len(batch)

    def _keep(self, chosen, rejected, **figures):
        means = {"chosen_reward": chosen.mean(), "rejected_reward": rejected.mean()}
        means["margin"] = chosen.mean() - rejected.mean()
        self.figures.append(figures | {name: mean.item() for name, mean in means.items() if not mean.isnan()})


def _wins(margins):
    return ((margins > 0).sum() + (margins == 0).sum() / 2).item() / len(margins)


def plain_preference_run(model, rows, spec, batches=None):
    """Trains `model` in place. It returns the history, and the objective with each step's figures."""
    objective = PlainPreferences(model, spec["loss"], spec["data"].get("max_length"))
    return plain_train(model, rows, spec, batches, objective=objective), objective
