#!/usr/bin/env bash
# As `tuneyard install-llama-cpp`, but it need not wait for pip. Usage: install-llama-cpp.sh VENV
exec python3 -I "$(dirname "$0")/../tuneyard/core/llama_cpp.py" "$1/llama.cpp"
