#!/usr/bin/env bash
# What `make demo` runs. The other libraries' output goes to out/demo.log, and is shown only if a job fails.
set -euo pipefail
mkdir -p out
: >out/demo.log

show() {
  "$@" 2>&1 |
    tee -a out/demo.log | grep --line-buffered -E '^(step |from_pretrained)|\[accel_ckpt\]' | sed -u 's/^/   /' ||
    { cat out/demo.log; exit 1; }
}

train() {
  show accelerate launch --config_file configs/distil.yaml examples/distil.py --output out/demo "$@"
}

kill_a_rank() {
  until [ -d out/demo-restart/checkpoint-20 ]; do sleep 0.1; done
  local pid
  pid=$(accel-ckpt status out/demo-restart --json | python -c 'import json, sys; print(json.load(sys.stdin)["attempts"][-1]["pid"])')
  echo "   kill -9 $pid  # rank 0"
  kill -9 "$pid"
}

echo "1. Two ZeRO-3 ranks train a student beside a frozen teacher, and save both."
train --steps 4
echo
echo "2. A new job loads that checkpoint, proves that it got the same state, and trains on."
train --steps 8 --load out/demo/step-4
echo
echo "3. accel-ckpt ls out/demo"
accel-ckpt ls out/demo | sed 's/^/   /'
echo
echo "4. An unedited Trainer script runs under accel-ckpt run --restarts 3, and one of its ranks is killed."
rm -rf out/demo-restart
kill_a_rank &
killer=$!
trap 'kill $killer 2>/dev/null' EXIT
show accel-ckpt run --restarts 3 -- \
  accelerate launch --config_file configs/zero3.yaml examples/plain_trainer.py --output out/demo-restart
trap - EXIT
wait $killer
echo
echo "5. accel-ckpt status out/demo-restart"
accel-ckpt status out/demo-restart | sed 's/^/   /'
cat <<'END'

You saw a save that accelerator.save_state cannot make (a frozen model beside a ZeRO-3 one), a resume that was proved
tensor by tensor, a copy of the student that from_pretrained loads, and a killed job that went on by itself. The scripts
are examples/distil.py and examples/plain_trainer.py. Next, try:

   .venv/bin/accel-ckpt inspect out/demo
   .venv/bin/accel-ckpt convert out/demo out/student --model student --dtype float32
   .venv/bin/accel-ckpt prune out/demo --keep-resumable 1
END
