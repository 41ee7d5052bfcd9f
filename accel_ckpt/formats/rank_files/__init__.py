"""One torch.save file for each rank, as verl and similar trainers write them under FSDP."""
