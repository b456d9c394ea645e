"""Real tiny training jobs through random faults, each compared with its unbroken twin.

python -m benchmarks.chaos [--faults 105] [--seed 0]
"""
