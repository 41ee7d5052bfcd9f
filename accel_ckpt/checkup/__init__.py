"""`doctor`: proves on the machines, network and storage of a job that its checkpoints work."""
