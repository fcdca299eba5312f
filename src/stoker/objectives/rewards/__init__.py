"""GRPO's rewards: the built-in ones, and calling the user's own."""
