# accelerate launch --config_file configs/zero3.yaml [--num_processes N] SCRIPT, from the repository's root.
# Stage, precision and accumulation stand in the JSON alone: Accelerate refuses them in both places.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 2
deepspeed_config:
  deepspeed_config_file: configs/zero3.json
  zero3_init_flag: true
