"""The reference for GRPO runs: a whole forward pass for each token, and one answer at a time. No trainer code."""

import copy
import re
import statistics

import numpy as np
import torch

from tests.support.models import DONE, make_tokenizer


class PlainGrpo:
    """Called with a batch of rows, it gives the loss, and keeps the `figures`. Its rewards are patterns."""

    def __init__(self, model, loss, rows, stop_ids, seed=42):
        self.model, self.reference = model, copy.deepcopy(model).requires_grad_(False)
        self.loss, self.rows, self.stop_ids, self.seed = loss, rows, {DONE, *stop_ids}, seed
        self.tokenizer, self.figures = make_tokenizer(), []

    def _distributions(self, model, ids):
        return torch.log_softmax(model.eval()(torch.tensor([ids])).logits[0].double() / self.loss.temperature, -1)

    def _scored(self, model, answer):
        tokens = answer["tokens"]
        return self._distributions(model, answer["prompt"] + tokens[:-1])[-len(tokens) :][range(len(tokens)), tokens]

    @torch.no_grad()
    def _sample(self, row, seed):
        prompt, tokens, entropies = (
            self.tokenizer.encode(f"<|turn|>user\n{row['prompt']}<|done|>\n<|turn|>assistant\n"),
            [],
            [],
        )
        for draw in np.random.RandomState(seed).random_sample(self.loss.max_new_tokens):
            logs = self._distributions(self.model, prompt + tokens)[-1]
            tokens.append(int((logs.exp().cumsum(0) <= draw).sum()))
            entropies.append(-float(logs.exp() @ logs))
            if tokens[-1] in self.stop_ids:
                break
        is_cut_off = tokens[-1] not in self.stop_ids
        text = self.tokenizer.decode(tokens if is_cut_off else tokens[:-1])
        reward = sum(each.weight for each in self.loss.rewards if re.search(each.pattern, text))
        if (over := len(tokens) - self.loss.max_new_tokens + self.loss.overlong_tokens) > 0:
            reward -= over / self.loss.overlong_tokens
        answer = {
            "prompt": prompt,
            "tokens": tokens,
            "is_cut_off": is_cut_off,
            "reward": reward,
            "entropies": entropies,
        }
        return answer | {"sampled": self._scored(self.model, answer)}

    def _groups(self, rows, attempt):
        seed = (self.seed, len(self.figures) + 1, attempt)
        numbers = range(self.loss.group_size)
        return [[self._sample(row, (*seed, place, number)) for number in numbers] for place, row in enumerate(rows)]

    def _roll_out(self, batch):
        def is_idle(group):
            return len({each["reward"] for each in group}) == 1

        self.groups = self._groups(batch, 0)
        answers = [each for group in self.groups for each in group]
        self.described = {
            "reward": statistics.mean(each["reward"] for each in answers),
            "answer_length": statistics.mean(len(each["tokens"]) for each in answers),
            "entropy": statistics.mean(value for each in answers for value in each["entropies"]),
            "cut_off_share": statistics.mean(each["is_cut_off"] for each in answers),
            "no_signal_share": statistics.mean(map(is_idle, self.groups)),
        }
        for attempt in range(1, self.loss.resample + 1):
            idle = [place for place, group in enumerate(self.groups) if is_idle(group)]
            random = np.random.RandomState((self.seed, len(self.figures) + 1, attempt))
            others = self._groups([self.rows[each] for each in random.randint(len(self.rows), size=len(idle))], attempt)
            for place, group in zip(idle, (each for each in others if not is_idle(each)), strict=False):
                self.groups[place] = group

    def __call__(self, batch):
        loss = self.loss
        if len(self.figures) % loss.updates == 0:
            self._roll_out(batch)
        self.figures.append(self.described)
        terms = []
        for group in self.groups:
            rewards = [each["reward"] for each in group]
            scale = statistics.stdev(rewards) + 1e-4 if loss.scale_rewards == "group" else 1
            for answer in group:
                advantage, policy = (
                    (answer["reward"] - statistics.mean(rewards)) / scale,
                    self._scored(self.model, answer),
                )
                change = policy - answer["sampled"]
                ratio = (change.mean().expand_as(change) if loss.ratio == "sequence" else change).exp()
                term = torch.max(-advantage * ratio, -advantage * ratio.clip(1 - loss.clip[0], 1 + loss.clip[1]))
                gap = self._scored(self.reference, answer) - policy
                term = term + loss.beta * ratio * (gap.exp() - gap - 1)
                terms.append(term[:0] if loss.mask_cut_off and answer["is_cut_off"] else term)
        if loss.normalization == "sequence":
            return sum(each.sum() / max(1, len(each)) for each in terms) / len(terms)
        count = len(terms) * loss.max_new_tokens if loss.normalization == "constant" else sum(map(len, terms))
        return torch.cat(terms).sum() / max(1, count)
