#!/usr/bin/env bash
# A SLURM job that saves before its time runs out and puts itself back in the queue.
# From the repository's root: sbatch examples/requeue.sbatch
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
# "B:" sends it to this script alone. SIGUSR1 would kill a launcher, with no save.
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

accelerate launch --config_file configs/zero3.yaml --num_processes "$SLURM_GPUS_ON_NODE" examples/long_run.py "$@" &
launcher=$!

# SIGTERM goes straight to the ranks, the launcher's children, which save and exit. The launcher would pass it on too,
# but kill them 30 seconds later. It gets the signal only if it has not started them yet.
# The child of `deepspeed` is a second launcher, which allows 30 seconds too.
out_of_time=
trap 'out_of_time=yes; pkill -TERM -P "$launcher" || kill -TERM "$launcher"' USR1

wait "$launcher"
status=$?
if [ -n "$out_of_time" ]; then
  wait "$launcher"  # The signal ended the first wait.
  scontrol requeue "$SLURM_JOB_ID"
  exit
fi
exit "$status"
