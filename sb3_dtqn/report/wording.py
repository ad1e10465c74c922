"""Builds sentences about runs that may differ from each other. They contain users' text, which the templates escape."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from sb3_dtqn.report.record import Record


def listed(names: Iterable[object], word: str = "and") -> str:
    *most, last = map(str, names)
    return f"{', '.join(most)} {word} {last}" if most else last


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def say(runs: list[Record], predicate: Callable[[Record], str], everyone: str = "Each run") -> list[str]:
    """Groups the runs by the phrase that ``predicate`` gives, and writes a sentence for each group that names its runs.

    A phrase must be in the past tense and the singular. An empty phrase gives no sentence.
    """
    groups: dict[str, list[Record]] = defaultdict(list)
    for run in runs:
        groups[predicate(run)].append(run)
    if len(groups) == 1:
        return [f"{everyone} {text}." for text in groups if text]
    return [
        f"{_name(own, runs)} {re.sub('^was ', 'were ', text) if len(own) > 1 else text}."
        for text, own in groups.items()
        if text
    ]


def budget_note(runs: Iterable[Record]) -> str:
    """Returns sentences on the runs' budgets, to append to a caption."""
    begun = [run for run in runs if run.status != "not started"]
    return "".join(f" {sentence}" for sentence in say(begun, had_budget))


def had_budget(run: Record) -> str:
    budget = f"had a budget of {run.budget}" if run.budget else "had a budget that was not recorded"
    if not run.start:
        return budget
    steps = "an unrecorded number of" if run.start_steps is None else f"{run.start_steps:,}"
    return f"began from the agent {run.start}, whose own run took {steps} steps, and then {budget}"


def _name(some: list[Record], runs: list[Record]) -> str:
    """Names ``some`` of the runs as briefly as is exact: by config, by environment, by both, or else by seed."""
    configs, envs = dict.fromkeys(run.config for run in some), dict.fromkeys(run.env for run in some)
    subject = "The run" + "s" * (len(some) > 1)
    if len(some) == sum(run.config in configs for run in runs):
        return f"{subject} of {listed(configs)}"
    if len(some) == sum(run.env in envs for run in runs):
        return f"{subject} on {listed(envs)}"
    sizes = Counter((run.config, run.env) for run in runs)
    seeds: dict[tuple[str, str], list[int | None]] = defaultdict(list)
    for run in some:
        seeds[run.config, run.env].append(run.seed)
    parts = [
        f"of {config} on {env}" + (f" with {seed_list(own)}" if len(own) < sizes[config, env] else "")
        for (config, env), own in seeds.items()
    ]
    return f"{subject} {listed(parts)}"


def seed_list(seeds: list[int | None]) -> str:
    known = sorted(seed for seed in seeds if seed is not None)
    return f"seed{'s' * (len(seeds) > 1)} {listed([*known, *['unknown'] * seeds.count(None)])}"
