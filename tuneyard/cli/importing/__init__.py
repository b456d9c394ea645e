"""Specs from the configurations of Axolotl, LLaMA-Factory and TRL. `converting.py` has the order of things."""
