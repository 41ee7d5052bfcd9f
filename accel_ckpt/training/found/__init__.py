"""State that the job has registered nowhere: we find it, save it, and put it back."""
