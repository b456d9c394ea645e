"""`python -m tuneyard.trainer.self_test DEVICE...`: whether each device computes what the CPU does."""

import sys

import torch


def check(device: str) -> None:
    generator = torch.Generator().manual_seed(0)
    # Small whole numbers, whose products and sums are exact at any precision that a GPU may choose.
    left, right = torch.randint(-2, 3, (2, 512, 512), generator=generator).float()
    if not torch.equal((left.to(device) @ right.to(device)).cpu(), left @ right):
        raise ArithmeticError("a matrix product came out wrong")


def main(devices: list[str]) -> str | None:
    for device in devices:
        try:
            check(device)
        except Exception as error:
            return f"{device}: {str(error).strip().partition(chr(10))[0]}"
    return None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
