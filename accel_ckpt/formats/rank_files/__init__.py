"""One torch.save file for each rank, as verl and its kin write them under FSDP."""
