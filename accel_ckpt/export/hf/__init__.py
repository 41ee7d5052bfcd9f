"""What transformers, PEFT and diffusers would save. The only code below `training` that imports them or torch."""
