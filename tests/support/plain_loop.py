"""The reference: one example at a time, the model's own forward pass, PyTorch's AdamW. It shares no trainer code."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.support.models import VOCABULARY, load_published
from tests.support.plain_compression import plain_divergence


def load_plain(folder, **options):
    return load_published(folder, dtype=torch.float32, **options)


def target_logits(model, row):
    labels = torch.tensor(row["labels"][1:])
    logits = model(input_ids=torch.tensor([row["input_ids"]]), use_cache=False).logits[0, :-1]
    return logits[labels != -100], labels[labels != -100]


def plain_losses(logits, targets, loss):
    if loss.get("type") != "gem":
        return F.cross_entropy(logits, targets, reduction="none")
    values = []
    for z, y in zip(logits, targets, strict=True):
        w = 1 if loss.get("h") == "linear" else torch.sigmoid(0.01 * (z - z[y])).detach()
        values.append((torch.softmax(z / loss.get("beta", 0.7), 0).detach() * w * (z - z[y])).sum())
    return torch.stack(values)


def example_losses(model, row, loss, teacher):
    """A list of rows is one chat."""
    if isinstance(row, list):
        parts = [example_losses(model, each, loss, teacher) for each in row]
        if loss.get("divergence") == "tlsd":
            parts = [part * len(part) / sum(map(len, parts)) for part in parts]
        return torch.cat(parts)
    logits, targets = target_logits(model, row)
    if loss.get("type") != "distill":
        return plain_losses(logits, targets, loss)
    real = VOCABULARY if loss.get("teacher") else None
    return plain_divergence(logits[:, :real], target_logits(teacher.eval(), row)[0][:, :real].detach(), targets, loss)


def plain_objective(per_example, loss):
    return {
        "token": lambda: torch.cat(per_example).mean(),
        "sequence": lambda: torch.stack([values.mean() for values in per_example]).mean(),
        "sequence_sum": lambda: torch.stack([values.sum() for values in per_example]).mean(),
    }[loss.get("weighting", "sequence_sum" if loss.get("type") == "distill" else "token")]()


def plain_rates(training, steps):
    warmup = math.ceil(training["warmup_ratio"] * steps)
    decay = [index / (steps - warmup) for index in range(steps - warmup)]
    shape = {"cosine": lambda x: math.cos(x * math.pi / 2) ** 2, "linear": lambda x: 1 - x, "constant": lambda x: 1}
    factors = [(index + 1) / warmup for index in range(warmup)] + [
        shape[training.get("schedule", "cosine")](x) for x in decay
    ]
    return [training["learning_rate"] * factor for factor in factors]


def plain_train(model, rows, spec, batches=None, teacher=None, after_step=lambda step: None, objective=None):
    """Trains `model` in place, and returns each step's loss, gradient norm and rate. `objective` takes a batch."""
    training, loss = spec["training"], spec.get("loss", {})
    size = training["batch_size"]
    batches = batches or [rows[start : start + size] for start in range(0, len(rows), size)] * training.get("epochs", 1)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [each for each in parameters if each.ndim > 1], "weight_decay": training["weight_decay"]},
        {"params": [each for each in parameters if each.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, eps=training["eps"])
    history = {"loss": [], "grad_norm": [], "learning_rate": plain_rates(training, len(batches))}
    model.train()
    for batch, rate in zip(batches, history["learning_rate"], strict=True):
        if objective is None:
            value = plain_objective([example_losses(model, row, loss, teacher) for row in batch], loss)
        else:
            value = objective(batch)
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)
        value.backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, training.get("max_grad_norm", 1) or math.inf)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        history["loss"].append(value.item())
        history["grad_norm"].append(norm.item())
        after_step(len(history["loss"]))
    return history


def assert_same_weights(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=tolerance)


def assert_same_curve(run, history):
    assert run.column("step") == list(range(1, len(history["loss"]) + 1))
    for name, expected in history.items():
        assert run.column(name) == pytest.approx(expected, rel=2e-5), name


def assert_equals_plain_loop(run, folder, rows, spec, **options):
    model = load_plain(folder, **options)
    assert_same_curve(run, plain_train(model, rows, spec))
    assert_same_weights(run.model(**options), model)
