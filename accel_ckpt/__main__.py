from accel_ckpt.cli import main

main()
