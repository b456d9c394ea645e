"""The checks of `tuneyard doctor` that need torch. `core/examining.py` starts one process of this for each rank."""
