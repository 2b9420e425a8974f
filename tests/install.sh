#!/usr/bin/env bash
# Install a built wheel and the last commit, on each version of TransformerLens, in new virtualenvs outside the
# checkout, and run the main job there. It downloads GPT-2, and takes about ten minutes.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
"${PYTHON:-python3}" -m pip wheel --quiet --no-deps --wheel-dir wheels "$root"

wheel=$(echo wheels/*.whl)
# Older versions of pip take an extra on a file URL only if it names a host.
for source in "git+file://$root" "lens-circuits[hooked] @ git+file://localhost$root" "$wheel" "${wheel}[hooked]"; do
    "${PYTHON:-python3}" -m venv --clear env
    # Only torch is pinned. All else is what a user gets today.
    env/bin/pip install --quiet "$(grep '^torch==' "$root/constraints/common.txt")" "$source"
    env/bin/pip list 2>/dev/null | grep -E '^transformer(s|-lens) '
    env/bin/circuits patch --task professions --n 16 --positions last --metric nie --rows 3 --quiet | tee table
    grep -q 'a9.h7' table
    env/bin/circuits attribute --task ioi --n 4 --over edges --rows 1 --quiet --out edges --overwrite
    env/bin/circuits explore --task ioi --n 4 --circuit edges --sizes 50 --quiet --out report --overwrite
done
