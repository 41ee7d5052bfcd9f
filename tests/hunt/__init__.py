"""Rehearses every trainer of TRL, and every optimizer of Trainer, to find state that a resume loses."""
