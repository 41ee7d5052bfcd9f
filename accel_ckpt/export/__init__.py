"""From a view to files that other tools load."""
