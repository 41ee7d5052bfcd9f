#!/usr/bin/env bash
# Installs the project outside the checkout, from a wheel and from the last commit's git URL. Runs a real job with each:
# on DDP without the extra, then on ZeRO-3 with it. Name one source, `wheel` or `git`, to try only that.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
cp -r "$checkout/examples" "$checkout/configs" "$checkout/tests/launch/script.py" .
unset PYTHONPATH
ranks=(torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=2)

prints() { # TEXT COMMAND...
  { timeout 300 "${@:2}" >log 2>&1 && grep -q "$1" log; } || { cat log; echo "Expected '$1' from: ${*:2}"; exit 1; }
}

save_resume_and_convert() { # FOLDER LAUNCHER...
  prints 'on 2 ranks' "${@:2}" examples/long_run.py --output "$1" --epochs 1
  prints 'Resumed at step 8' "${@:2}" examples/long_run.py --output "$1" --epochs 2
  prints 'Wrote' accel-ckpt convert "$1" "$1-model"
  prints 'tensors are equal' accel-ckpt diff "$1" "$1-model"
}

for source in ${1:-wheel git}; do
  (
    "${PYTHON:-python3}" -m venv "$source"
    export VIRTUAL_ENV="$work/$source" PATH="$work/$source/bin:$PATH"
    ${INSTALL_TORCH:-pip install --quiet} "$(grep '^torch==' "$checkout/requirements.txt")"
    if [ "$source" = wheel ]; then
      pip wheel --quiet --no-deps --wheel-dir dist "$checkout"
      url="file://$(echo "$work"/dist/*.whl)"
    else
      url="git+file://localhost$checkout"
    fi

    pip install --quiet "accel-ckpt @ $url"
    prints None python -c 'import importlib.util; print(importlib.util.find_spec("deepspeed"))'
    save_resume_and_convert "$source-ddp" "${ranks[@]}"
    prints 'Active: ' accel-ckpt run -- "${ranks[@]}" script.py "$source-unedited"
    prints 'checkpoint-6 .* complete' accel-ckpt ls "$source-unedited"

    pip install --quiet "accel-ckpt[deepspeed] @ $url"
    save_resume_and_convert "$source-zero3" accelerate launch --config_file configs/zero3.yaml
    prints 'ZeRO-3' accel-ckpt inspect "$source-zero3"
    echo "Installed from $source on $(python --version), without and with the extra: saved, resumed and converted."
  )
done
