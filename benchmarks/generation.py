"""Grading's generation against plain `generate`, one prompt at a time, on a table of questions and labels.

python -m benchmarks.generation examples/tickets.csv --prompt COLUMN
"""

import argparse
import csv
import random
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tuneyard.core.hardware import host_memory_mib
from tuneyard.trainer.generation.decoding import Request, likeliest
from tuneyard.trainer.grading.answering import Answerer
from tuneyard.trainer.runtime.ranks import Ranks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--prompt", required=True, help="The column of the questions.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--count", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=24, help="The longest answer.")
    options = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device).eval()
    with options.table.open(encoding="utf-8-sig", newline="") as file:
        texts = [row[options.prompt] for row in csv.DictReader(file)]
    chats = [
        [{"role": "user", "content": text}] for text in random.Random(0).sample(texts, min(options.count, len(texts)))
    ]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]

    def alone(prompt: list[int]) -> list[int]:
        ids = torch.tensor([prompt], device=device)
        output = model.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=options.tokens
        )
        return list(output[0, len(prompt) :].tolist())

    alone(prompts[0])
    began = time.perf_counter()
    plain = [alone(prompt) for prompt in prompts]
    middle = time.perf_counter()
    answerer = Answerer(model, tokenizer, Ranks(0, 1, device), host_memory_mib() << 20)
    batched = answerer.answer([Request(each, options.tokens) for each in prompts], likeliest(model), lambda _: None)
    slow, fast = middle - began, time.perf_counter() - middle
    equal = sum(one == other for one, other in zip(plain, batched, strict=True))
    print(f"{len(prompts)} prompts, {sum(map(len, plain))} new tokens, {equal} answers equal")
    print(f"one at a time {slow:.1f} s, batched {fast:.1f} s: {slow / fast:.1f}x")


if __name__ == "__main__":
    main()
