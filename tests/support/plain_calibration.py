"""The default recipes as docs/compression.md states them, from whole passes of two whole models, with inverses."""

import copy
import re

import torch
import torch.nn.functional as F

from tests.support.plain_compression import NF3, layers_of, matrix


def damped(gram, tokens, strength, rounding=1e-3):
    diagonal = gram.diagonal()
    ridge = strength * (len(gram) / tokens) ** 0.5 * diagonal[diagonal > 0].median()
    return gram + torch.diag(rounding * diagonal + ridge)


def _levels(low, high, format):
    if format == "nf3":
        return torch.cat([level * (high if level >= 0 else -low) for level in NF3], -1)
    top = 2 ** int(format[-1]) - 1
    scale = (high - low) / top
    return (torch.arange(top + 1) + (low / scale).round()) * scale


def plain_gptq(weight, gram, format, size):
    """The paper's algorithm, a column at a time. It returns the rounded weight."""
    order = gram.diagonal().argsort(descending=True)
    upper = torch.linalg.cholesky(torch.linalg.inv(gram[order][:, order]), upper=True)
    costs = (upper.diagonal() ** -2)[order.argsort()].view(-1, size)
    groups = weight.reshape(len(weight), -1, size)
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    shares = [1 - step / (10 * int(format[-1])) for step in range(11)]
    candidates = torch.stack([_levels(low * share, high * share, format) for share in shares])
    errors = ((groups[..., None] - candidates[..., None, :]).square().amin(-1) * costs).sum(-1)
    levels = candidates.take_along_dim(errors.argmin(0)[None, ..., None], 0)[0]

    left, rounded = weight[:, order].clone(), torch.empty_like(weight)
    for turn, column in enumerate(order.tolist()):
        group, place = divmod(column, size)
        own = levels[:, group]
        value = own.gather(1, (own - left[:, turn, None]).abs().argmin(1, keepdim=True))[:, 0]
        value = torch.where(groups[:, group].argmin(1) == place, own[:, 0], value)
        rounded[:, column] = value = torch.where(groups[:, group].argmax(1) == place, own[:, -1], value)
        left[:, turn:] -= ((left[:, turn] - value) / upper[turn, turn])[:, None] * upper[turn, turn:]
    return rounded


def _watch(model, examples, modules):
    """Each module's inputs and outputs, over all tokens."""
    seen = {name: [] for name in modules}

    def note(name, given, output):
        output = output if isinstance(output, torch.Tensor) else output[0]
        seen[name].append([each.flatten(0, -2).clone() for each in (given[0], output)])

    hooks = [
        model.get_submodule(name).register_forward_hook(lambda _, given, output, name=name: note(name, given, output))
        for name in modules
    ]
    for ids in examples:
        model(input_ids=ids[None], use_cache=False)
    for hook in hooks:
        hook.remove()
    return {name: [torch.cat(parts) for parts in zip(*calls, strict=True)] for name, calls in seen.items()}


@torch.no_grad()
def plain_in_order(original, examples, order, writers, compress):
    """`order` and `writers` are a block's layers. `compress` has a layer's name, best weight and damped Gram matrix."""
    model, tokens = copy.deepcopy(original), sum(map(len, examples))
    blocks = dict.fromkeys(found[0] for name in layers_of(model) if (found := re.match(r".*?\.\d+(?=\.)", name)))
    for block in blocks:
        for path in order:
            name = f"{block}.{path}"
            summed = [f"{block}.{each}" for each in writers[: writers.index(path) + 1]] if path in writers else []
            wanted, seen = (_watch(each, examples, {name, block, *summed}) for each in (original, model))
            target, reached = (
                each[block][0] + sum(each[writer][1] for writer in summed) if summed else each[name][1]
                for each in (wanted, seen)
            )
            inputs, weight = seen[name][0], matrix(model.get_submodule(name))
            gram = damped(inputs.T @ inputs, tokens, 3)
            weight.copy_(compress(name, weight + (gram.inverse() @ inputs.T @ (target - reached)).T, gram))
    return model


def plain_weighted(model, examples, groups):
    """For each group of names: the squared singular values of SWR', and a function from a rank to the factors."""
    layers, seen, tokens = {name: model.get_submodule(name) for names in groups for name in names}, [], 0
    hooks = [
        layer.register_forward_hook(lambda _, given, output, name=name: seen.append((name, given[0], output)))
        for name, layer in layers.items()
    ]
    grams, curvatures = dict.fromkeys(layers, 0), dict.fromkeys(layers, 0)
    for ids in examples:
        seen.clear()
        tokens += len(ids)
        loss = F.cross_entropy(model(input_ids=ids[None]).logits[0, :-1], ids[1:], reduction="sum")
        for (name, given, _), gradient in zip(seen, torch.autograd.grad(loss, [each[2] for each in seen]), strict=True):
            given, gradient = given.detach().flatten(0, -2), gradient.flatten(0, -2)
            grams[name] += given.T @ given
            curvatures[name] += gradient.T @ gradient
    for hook in hooks:
        hook.remove()

    def solve(names):
        weights = torch.cat([matrix(layers[name]).detach().T for name in names], 1)
        # Only the side that is measured as it is gets the damping against rounding.
        of_inputs, of_outputs = (0, 1e-3) if len(names) == 1 and weights.shape[1] < len(weights) else (1e-3, 0)
        gram = damped(sum(grams[name] for name in names) / len(names), tokens, 1, of_inputs)
        curvature = torch.block_diag(*(damped(curvatures[name], tokens, 1, of_outputs) for name in names))
        s, r = (torch.linalg.cholesky(each, upper=True) for each in (gram, curvature))
        u, d, v = torch.linalg.svd(s @ weights @ r.T, full_matrices=False)
        return d.square(), lambda rank: (s.inverse() @ u[:, :rank] * d[:rank], v[:rank] @ r.T.inverse())

    return [solve(names) for names in groups]
