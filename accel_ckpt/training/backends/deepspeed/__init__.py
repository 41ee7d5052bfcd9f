"""DeepSpeed engines, trained and frozen."""
