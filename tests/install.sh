#!/usr/bin/env bash
# In a new environment outside the checkout, installs a wheel and then the last commit by git, and tries each.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
outside=$(mktemp -d)
trap 'rm -rf "$outside"' EXIT
cd "$outside"
cp "$checkout"/notebooks/{run.py,quickstart.ipynb} .
"$PYTHON" -m venv env
export PATH=$outside/env/bin:$PATH

pip wheel --quiet --no-deps "$checkout"
pip install --quiet --no-compile "torch==$TORCH" nbddp-*.whl ipykernel matplotlib nbclient scikit-learn
check() {
  test -f env/lib/*/site-packages/nbddp/py.typed
  test -f env/lib/*/site-packages/nbddp/_notebook/lab/controls.js
  test -f env/share/jupyter/labextensions/nbddp/index.js
  python run.py quickstart.ipynb
  python -m nbddp doctor
}
check
cp -r env/lib/*/site-packages/nbddp from-wheel
pip install --quiet --force-reinstall --no-deps "git+file://$checkout"
# The same files would only do the same again.
diff -r -q -x __pycache__ from-wheel env/lib/*/site-packages/nbddp || check
