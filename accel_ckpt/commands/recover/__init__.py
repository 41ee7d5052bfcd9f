"""`recover`: saves what it can of a broken checkpoint, and reports how far each tensor can be trusted."""
