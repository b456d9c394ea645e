"""Compression and distillation as the papers state them, with autograd and whole tensors. It shares no trainer code."""

import itertools
import re

import torch
import torch.nn.functional as F
from torch.nn.utils import parametrize
from transformers.pytorch_utils import Conv1D

NF3 = [-1, -0.5350227355957031, -0.246931403875351, 0, 0.1833375245332718, 0.3819939494132996, 0.6229856610298157, 1]
_PRIVATE = {
    "gpt2": r"mlp\.c_proj",
    "mistral": "k_proj|v_proj|o_proj|down_proj",
    "opt": "out_proj|fc2",
}


def _straight_through(rounded, values):
    return rounded.detach() + (values - values.detach())


def plain_quantize(weight, format, group_size, *, training=True):
    x = weight.reshape(-1, weight.shape[1] if group_size == -1 else group_size)
    low, high = x.amin(1, keepdim=True), x.amax(1, keepdim=True)
    if format == "nf3":
        scale = torch.where(x >= 0, high.abs(), low.abs())
        levels = x.new_tensor(NF3[::-1])
        nearest = levels[((x / scale)[..., None] - levels).abs().argmin(-1)]
        return (_straight_through(nearest, x / scale) * scale).reshape(weight.shape)
    top = 2 ** int(format[-1]) - 1
    scale = (high - low).clamp(min=1e-5) / top
    zero = (-(low / scale).round()).clamp(0, top).detach()
    steps = x / scale
    rounded = steps.sign() * (steps.abs() + 0.5).floor() if training else steps.round()
    return (((_straight_through(rounded, steps) + zero).clamp(0, top) - zero) * scale).reshape(weight.shape)


def plain_bounds(weight, inputs, format, group_size, found=None):
    """Where float32 cannot tell the best candidates apart, the one nearest to the bounds that were `found` wins."""
    groups, tokens = weight.reshape(len(weight), -1, group_size), inputs.reshape(len(inputs), -1, group_size).double()
    bounds, errors = [], []
    for i, j in itertools.product(range(10), repeat=2):
        low, high = groups.amin(2, keepdim=True) * (1 - j / 20), groups.amax(2, keepdim=True) * (1 - i / 20)
        rounded = plain_quantize(groups.clamp(low, high).flatten(1), format, group_size, training=False)
        errors.append(
            torch.einsum("tgs,ogs->ogt", tokens, (rounded.view_as(groups) - groups).double()).square().mean(2)
        )
        bounds.append(torch.cat([low, high], 2))
    bounds, errors = torch.stack(bounds), torch.stack(errors)
    if found is not None:
        distances = (bounds - torch.stack([found["low"], found["high"]], 2)).abs().sum(3)
        errors = distances.where(errors <= errors.amin(0) * (1 + 1e-5), torch.inf)
    return bounds.gather(0, errors.argmin(0)[None, ..., None].expand(1, -1, -1, 2))[0].unbind(2)


def layers_of(model):
    found = {name: each for name, each in model.named_modules() if isinstance(each, torch.nn.Linear | Conv1D)}
    return {name: layer for name, layer in found.items() if layer is not model.get_output_embeddings()}


def matrix(layer):
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def _in_blocks(layers):
    return {name: layer for name, layer in layers.items() if re.search(r"\.\d+\.", name)}


@torch.no_grad()
def all_inputs(model, layers, rows):
    """What each layer is given, from whole forward passes."""
    seen = {name: [] for name in layers}
    hooks = [
        layer.register_forward_pre_hook(lambda _, given, name=name: seen[name].append(given[0].flatten(0, -2)))
        for name, layer in layers.items()
    ]
    model.eval()
    for row in rows:
        model(input_ids=torch.tensor([row["input_ids"]]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return {name: torch.cat(parts) for name, parts in seen.items() if parts}


@torch.no_grad()
def plain_clip(model, rows, format, group_size, found):
    layers = _in_blocks(layers_of(model))
    for name, inputs in all_inputs(model, layers, rows).items():
        if not name.endswith(("q_proj", "k_proj", "c_attn", "query_key_value")):
            weight = matrix(layers[name])
            size = weight.shape[1] if group_size == -1 else group_size
            bounds = plain_bounds(weight, inputs, format, size, found(name))
            weight.copy_(weight.clamp(*(bound.repeat_interleave(size, 1) for bound in bounds)))


class _Computed(torch.nn.Module):
    """A layer's weight as a function of what it stores and of further parameters, as `[outputs, inputs]`."""

    def __init__(self, layer, compute, **parameters):
        super().__init__()
        self.compute, self.transposed = compute, isinstance(layer, Conv1D)
        self.own = torch.nn.ParameterDict(parameters)

    def forward(self, weight):
        result = self.compute(weight.T if self.transposed else weight, self)
        return result.T if self.transposed else result


def _compute_weight(layer, compute, **parameters):
    parametrize.register_parametrization(layer, "weight", _Computed(layer, compute, **parameters))


def plain_lora(model, first_a, scaling):
    """W + BA, from the A with which the run began. All else is frozen."""
    model.requires_grad_(False)
    for name, a in first_a.items():
        layer = model.get_submodule(name)
        b = torch.zeros(len(matrix(layer)), len(a))
        _compute_weight(layer, lambda weight, it: weight + scaling * it.own["b"] @ it.own["a"], a=a.clone(), b=b)


def plain_quantize_layers(model, format, group_size):
    for layer in layers_of(model).values():
        _compute_weight(layer, lambda weight, it: plain_quantize(weight, format, group_size, training=it.training))


class PlainFactored(torch.nn.Module):
    def __init__(self, basis, coefficients, bias):
        super().__init__()
        self.basis = basis
        self.coefficients = torch.nn.Linear(*coefficients.shape, bias=False)
        self.coefficients.weight.data, self.coefficients.bias = coefficients.T.float().contiguous(), bias

    def forward(self, inputs):
        return self.coefficients(inputs @ self.basis)


@torch.no_grad()
def plain_basis_sharing(model, rows, percent, span, *, update):
    layers = _in_blocks(layers_of(model))
    groups = {}
    for name in layers:
        block, kind = re.search(r"\.(\d+)\.(.*)", name).groups()
        size = 1 if re.search(_PRIVATE.get(model.config.model_type, "o_proj|down_proj"), kind) else span
        groups.setdefault((kind, int(block) // size, size), []).append(name)

    def grams(watched):
        inputs = all_inputs(model, watched, rows)
        return {
            key: sum(inputs[name].double().T @ inputs[name].double() for name in names) for key, names in groups.items()
        }

    bases = {}
    for key, gram in grams(layers).items():
        (b, a), g = matrix(layers[groups[key][0]]).shape, key[2]
        k = a * b * g * (100 - percent) // (100 * (a + g * b))
        if torch.linalg.cholesky_ex(gram).info:
            gram = gram + (7e-6 - torch.linalg.eigvalsh(gram)[0]) * torch.eye(a)
        s = torch.linalg.cholesky(gram, upper=True)
        u, d, v = torch.linalg.svd(s @ torch.cat([matrix(layers[name]).T for name in groups[key]], 1).double(), False)
        signs = torch.stack([row[row.abs().argmax()].sign() for row in v[:k]])
        bases[key] = torch.linalg.inv(s) @ u[:, :k] * d[:k] * signs
        basis = torch.nn.Parameter(bases[key].float())
        for name, coefficients in zip(groups[key], (v[:k] * signs[:, None]).split(b, 1), strict=True):
            model.set_submodule(name, PlainFactored(basis, coefficients, layers[name].bias))
    if update:
        for key, h in grams({name: model.get_submodule(name) for name in layers}).items():
            for name in groups[key]:
                fitted = torch.linalg.solve(
                    bases[key].T @ h @ bases[key], bases[key].T @ h @ matrix(layers[name]).T.double()
                )
                model.get_submodule(name).coefficients.weight.copy_(fitted.T)


def plain_divergence(logits, teacher_logits, targets, loss):
    """One example's value for each target."""
    z, p = logits.softmax(-1), teacher_logits.softmax(-1)

    def kl(a, b):
        return (a * (a / b).log()).sum(-1)

    gamma, hardness = loss.get("gamma"), F.cross_entropy(teacher_logits, targets, reduction="none")
    return {
        "forward": lambda: kl(p, z),
        "reverse": lambda: kl(z, p),
        "cakld": lambda: gamma * kl(z, p) + (1 - gamma) * kl(p, z),
        "jsd": lambda: (kl(p, (p + z) / 2) + kl(z, (p + z) / 2)) / 2,
        "tlsd": lambda: (hardness / 10).softmax(0) * -(p * z.log()).sum(-1),
    }[loss.get("divergence", "cakld")]()
