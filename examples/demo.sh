#!/usr/bin/env bash
# What `make demo` runs. The other libraries' output goes to out/demo.log, and is shown only if a job fails.
set -euo pipefail
mkdir -p out
: >out/demo.log

train() {
  accelerate launch --config_file configs/distil.yaml examples/distil.py --output out/demo "$@" 2>&1 |
    tee -a out/demo.log | grep --line-buffered -E '^(step |from_pretrained|\[accel_ckpt\])' | sed -u 's/^/   /' ||
    { cat out/demo.log; exit 1; }
}

echo "1. Two ZeRO-3 ranks train a student beside a frozen teacher, and save both."
train --steps 4
echo
echo "2. A new job loads that checkpoint, proves that it got the same state, and trains on."
train --steps 8 --load out/demo/step-4
echo
echo "3. accel-ckpt ls out/demo"
accel-ckpt ls out/demo | sed 's/^/   /'
cat <<'END'

You saw a save that accelerator.save_state cannot make (a frozen model beside a ZeRO-3 one), a resume that was proved
tensor by tensor, and a copy of the student that from_pretrained loads. The script is examples/distil.py. Next, try:

   .venv/bin/accel-ckpt inspect out/demo
   .venv/bin/accel-ckpt convert out/demo out/student --model student --dtype float32
   .venv/bin/accel-ckpt prune out/demo --keep-resumable 1
END
