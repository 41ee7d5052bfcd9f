"""The live models, with one backend for each kind of sharding."""
