"""Time to the validation loss that the best peer reaches in a given time."""

import functools
import math

from benchmarks.training import present, small_vocabulary_step_seconds, tiny_contest


def race(arguments):
    step_seconds = small_vocabulary_step_seconds(arguments)
    for corpus in arguments.corpora:
        print(f"{corpus.name}: time to the best peer's loss after {arguments.seconds:g} s")
        contest = tiny_contest(arguments, corpus, 8192, 8)
        name = _best_peer(contest, step_seconds, arguments)
        steps = round(arguments.seconds / step_seconds[name])
        bar = _loss_at_best_rate(contest, name, steps, arguments.rate)
        ours = _fewest_steps(contest, bar, steps, arguments.repeats)
        sooner = arguments.seconds / (ours * step_seconds["Stoker"])
        print(f"  Stoker is past {bar:.3f} in {ours} steps with every seed: {sooner:.1f}x sooner")


def _loss(contest, name, steps, **recipe):
    loss = contest.final_loss(name, steps, **recipe)
    described = ", ".join(f"{key} {value:g}" for key, value in recipe.items())
    print(f"  {name}, {steps} steps, {described}: {loss:.3f}")
    return loss


def _best_peer(contest, step_seconds, arguments):
    """Each peer in its faster mode, for a sixth of the time."""

    def trial(name):
        steps = math.ceil(arguments.seconds / 6 / step_seconds[name])
        return _loss(contest, name, steps, lr=arguments.rate)

    fastest_modes = [
        min((name for name in step_seconds if name.startswith(peer)), key=step_seconds.get)
        for peer in present(["Trainer", "litgpt"], arguments)
    ]
    return min(fastest_modes, key=trial)


def _loss_at_best_rate(contest, name, steps, rate):
    """Whole runs, until one beats those at half and at twice its rate."""
    loss_at = functools.cache(lambda lr: _loss(contest, name, steps, lr=lr))
    for factor in 0.5, 2:
        while loss_at(rate * factor) < loss_at(rate):
            rate *= factor
    return loss_at(rate)


def _fewest_steps(contest, bar, peer_steps, seeds):
    """Each try is a whole run with its own schedule, as the peer's is. The first two only aim."""
    loss_of = functools.cache(lambda steps, seed: _loss(contest, "Stoker", steps, seed=seed))
    short, long = math.ceil(peer_steps / 5), math.ceil(peer_steps / 3) + 1
    share = (loss_of(short, 0) - bar) / (loss_of(short, 0) - loss_of(long, 0))
    steps = math.ceil(short * (long / short) ** share)
    while any(loss_of(steps, seed) > bar for seed in range(seeds)):
        steps = math.ceil(steps * 1.04)
    return steps
