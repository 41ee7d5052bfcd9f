#!/usr/bin/env bash
# Installs the last commit outside the checkout, from a wheel and from a git URL, and runs a real job with each.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
cp -r "$checkout/examples" "$checkout/configs" .

for source in wheel git; do
  "${PYTHON:-python3}" -m venv "$source"
  "$source/bin/pip" install --quiet "$(grep '^torch==' "$checkout/requirements.txt")"
  if [ "$source" = wheel ]; then
    "$source/bin/pip" wheel --quiet --no-deps --wheel-dir dist "$checkout"
    "$source/bin/pip" install --quiet dist/*.whl
  else
    "$source/bin/pip" install --quiet "git+file://$checkout"
  fi
  (
    export PATH="$work/$source/bin:$PATH"
    launch=(timeout 300 accelerate launch --config_file configs/zero3.yaml examples/long_run.py --output "run-$source")
    "${launch[@]}" --epochs 1 >first.log 2>&1 || { cat first.log; exit 1; }
    "${launch[@]}" --epochs 2 2>&1 | tee second.log | grep 'Resumed at step 8' || { cat second.log; exit 1; }
    grep -q 'on 2 ranks' second.log
    accel-ckpt convert "run-$source" "model-$source"
    accel-ckpt diff "run-$source" "model-$source"
  )
  echo "Installed from $source: saved, resumed and converted."
done
