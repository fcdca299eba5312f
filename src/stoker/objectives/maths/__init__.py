"""The `final_number` reward: finding a final answer in a text, and comparing it with a key."""
