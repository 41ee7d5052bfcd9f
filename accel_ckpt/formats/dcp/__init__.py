"""torch.distributed.checkpoint folders, as FSDP and OLMo-core write them."""
