"""The files of `torch.save`, read and written without torch and without executing a pickle."""
