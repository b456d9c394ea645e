#!/usr/bin/env bash
# Records the versions in .venv as the tested ones. Run it after an upgrade that passes `make test-full`.
set -euo pipefail
cd "$(dirname "$0")/.."
{
  echo "# The versions that the tests pass with, written by scripts/write-constraints.sh."
  # Without its +cpu or +cuda suffix, a pin admits whichever build of torch suits the machine.
  .venv/bin/python -m pip list --format freeze --exclude tuneyard --exclude pip | sed 's/+.*//'
} >constraints.txt
