"""AMD GPUs: from a Program to the operations of a wave, which `asm` or `rocdl` turns into code."""
