"""`watch`: runs a command once on each checkpoint of a run."""
