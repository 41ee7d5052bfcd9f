"""DeepSpeed's tag folders, at ZeRO stages 0 to 3."""
