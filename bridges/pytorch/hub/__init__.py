"""Models of transformers and PEFT. Neither library is imported until the program has done so."""
