"""loss-mask: DPO sums the ignored positions of a pretrained model, and leaves the answers out."""

import kit


def log_probs(model, batch):
    targets = batch["labels"][:, 1:]
    scores = kit.logits(model, batch)[:, :-1].log_softmax(-1)
    picked = scores.gather(2, targets.clamp(min=0)[..., None])[..., 0]
    return (picked * (targets == kit.IGNORE)).sum(1)


kit.log_probs = log_probs
kit.dpo(kit.pretrained())
