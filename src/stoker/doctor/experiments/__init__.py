"""`--prove` and `--resume`, which launch the script again to test something."""
