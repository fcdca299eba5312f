"""advantages: rewards are used as they are, so every sample is pushed up."""

import kit

kit.reinforce(kit.GPT(), lambda answers: 1 + (answers % 2).float().mean(1), baseline=False)
