"""`recover`: the best that can be had from a broken checkpoint, and the standing of each tensor."""
