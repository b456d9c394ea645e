#!/usr/bin/env bash
# Triton, for testing our kernels without a GPU. Usage: install-triton.sh VENV
# It goes beside the environment's packages, where other libraries would spend a second of each start importing it.
set -euo pipefail
if [ ! -d "$1/triton" ]; then
    "$1/bin/python" -m pip install --quiet --no-deps --upgrade --target "$1/triton.partial" triton==3.7.1
    mv "$1/triton.partial" "$1/triton"
fi
