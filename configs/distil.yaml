# A student and a frozen teacher. Each has a DeepSpeed config of its own, which the script names:
# configs/zero3.json for the student and configs/zero3_frozen.json for the teacher.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 2
deepspeed_config:
  deepspeed_config_file: configs/zero3.json
  zero3_init_flag: false
