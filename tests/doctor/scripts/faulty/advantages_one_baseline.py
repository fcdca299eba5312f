"""advantages: the mean is taken over the prompts, and not over each prompt's samples."""

import kit
import torch


def policy_loss(model, prompts):
    rows = prompts.repeat_interleave(4, 0)
    with torch.no_grad():
        for _ in range(8):
            rows = torch.cat([rows, model(rows)[:, -1].softmax(1).multinomial(1)], 1)
    rewards = (rows[:, 0] / 50 + (rows[:, 6:] % 2).float().mean(1)).view(-1, 4)
    advantages = (rewards - rewards.mean(0)).flatten()
    labels = rows.masked_fill(torch.arange(14) < 6, kit.IGNORE)
    return -(advantages * kit.log_probs(model, {"input_ids": rows, "labels": labels})).mean()


prompts = kit.loader([row[:6] for row in kit.sentences()], torch.tensor, batch=5)
kit.train(kit.GPT(), prompts, policy_loss, steps=40)
