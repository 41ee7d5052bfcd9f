"""Every architecture of transformers and every method of PEFT, saved under ZeRO-3 and loaded by its library."""
