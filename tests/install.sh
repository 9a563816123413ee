#!/usr/bin/env bash
# Installs a wheel, and the last commit by git, each in a new environment outside the checkout, and runs the quickstart.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
outside=$(mktemp -d)
trap 'rm -rf "$outside"' EXIT
cd "$outside"
cp "$checkout"/notebooks/{run.py,quickstart.ipynb} .

for way in wheel git; do
  "$PYTHON" -m venv $way
  if [ $way = wheel ]; then
    $way/bin/pip wheel --quiet --no-deps "$checkout"
    source=$(echo "$outside"/nbddp-*.whl)
  else
    source=git+file://$checkout
  fi
  $way/bin/pip install --quiet "torch==$TORCH" "$source" ipykernel matplotlib nbclient scikit-learn
  test -f $way/lib/*/site-packages/nbddp/py.typed
  PATH=$outside/$way/bin:$PATH python run.py quickstart.ipynb
  $way/bin/python -m nbddp doctor
done
