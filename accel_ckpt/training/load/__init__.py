"""A load: repair, verify, plan, apply."""
