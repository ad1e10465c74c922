"""A report's methods paragraph, for pasting into a paper. All that it says of the runs is read from their files."""

from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise

from sb3_dtqn.evaluation.statistics import MIN_SEEDS, RESAMPLES
from sb3_dtqn.report.cells import Cells, all_cells, scored_runs
from sb3_dtqn.report.formats import span
from sb3_dtqn.report.ranking import HUMAN, RELATIVE, Ranking
from sb3_dtqn.report.record import DURING, FINAL, STICKY, TRAINING_GAMES, Record
from sb3_dtqn.report.wording import counted, had_budget, listed, say, seed_list

_SOFTWARE = ("sb3_dtqn", "Stable-Baselines3", "PyTorch", "Gymnasium", "ale-py", "Python")
_EACH = "Each run "
_MOST_SETTINGS = 4  # configs that differ in more settings are too unlike to compare in a sentence
_SCALES = {
    HUMAN: "Across games, scores are human-normalised: 0 is random play and 1 is a human.",
    RELATIVE: "Across environments, scores are rescaled so that the worst run on each is 0 and the best is 1.",
}


def describe_methods(games: Cells, rankings: list[Ranking]) -> str:
    """Writes the methods paragraph for the runs whose scores are in the tables. It is empty if there are none."""
    if not (runs := scored_runs(games)):
        return ""
    sentences = [
        _design(runs),
        *say(runs, _agent),
        *say(runs, _differing_settings(runs)),
        *say(runs, lambda run: _seeds(games[run.env][run.config].scored), "Each configuration"),
        *say(runs, _budgets(runs)),
        *say(runs, lambda run: "" if run.status == "finished" else "had yet to finish"),
        *_left_out(games),
        *say(runs, _observation),
        *say(runs, _environment),
        *say(runs, _sticky_actions),
        *say(runs, lambda run: _scoring(run, games[run.env][run.config].source)),
        *_statistics(games, rankings),
        *say(runs, _software),
        *say(
            runs,
            lambda run: f"trained on {run.hardware}" if run.hardware else "trained on hardware that was not recorded",
        ),
    ]
    again = (last.startswith(_EACH) and this.startswith(_EACH) for last, this in pairwise(["", *sentences]))
    return " ".join(
        text.replace(_EACH, "It ", 1) if same else text for text, same in zip(sentences, again, strict=True)
    )


def _design(runs: list[Record]) -> str:
    configs: dict[str, list[str]] = defaultdict(list)
    for config in dict.fromkeys(run.config for run in runs):
        configs[listed(sorted({run.env for run in runs if run.config == config}))].append(config)
    return f"We trained {'; '.join(f'{listed(names)} on {envs}' for envs, names in configs.items())}."


def _agent(run: Record) -> str:
    if not (run.algo and run.parameters):
        return ""
    attention = "" if run.attends is None else f", {'with' if run.attends else 'without'} attention between tokens"
    return f"used {run.algo.upper()} and a network of {run.parameters:,} parameters{attention}"


def _differing_settings(runs: list[Record]) -> Callable[[Record], str]:
    """Returns a function that lists the scalar settings in which a run differs from its rivals.

    Config names aren't enough, since a name gives only one side of a difference.
    """

    def describe(run: Record) -> str:
        rivals = [other.entry for other in runs if (other.env, other.algo) == (run.env, run.algo) and other.entry]
        keys = sorted({key for entry in rivals for key in entry if any(entry[key] != each.get(key) for each in rivals)})
        plain = [f"{key}={run.entry[key]}" for key in keys if isinstance(run.entry.get(key), int | float | str)]
        return f"had {listed(plain)}" if plain and len(keys) <= _MOST_SETTINGS else ""

    return describe


def _seeds(runs: list[Record]) -> str:
    return f"used {seed_list([run.seed for run in runs])}"


def _budgets(runs: list[Record]) -> Callable[[Record], str]:
    """Returns a function that states a run's budget, and also the steps taken if the budget doesn't give them."""
    phrases = {}
    for budget in {run.budget for run in runs}:
        taken = f"{span(run.steps for run in runs if run.budget == budget)} steps"
        phrases[budget] = "" if taken == budget else f", and took {taken}"
    return lambda run: had_budget(run) + phrases[run.budget]


def _left_out(games: Cells) -> list[str]:
    count = sum(len(cell.runs) - len(cell.scored) for cell in all_cells(games))
    reasons = "failed, had yet to finish, had no score or repeated a seed"
    return [f"We left out {counted(count, 'further run')} that {reasons}."] if count else []


def _observation(run: Record) -> str:
    if run.settings_lost:
        return "had observations whose kind could not be read"
    if run.sprites:
        return (
            "observed sprites, which a designed program extracts from the screen, "
            "so these scores are not comparable with those of agents that learn from pixels"
        )
    if run.pixels:
        return "observed pixels"
    return "" if _additions(run) else "used the environment's own observations"


def _additions(run: Record) -> list[str]:
    """Lists the wrappers between the environment and the agent, except Atari's, which have their own sentence."""
    additions = []
    for name, arguments in run.wrappers:
        if not (run.atari and name.startswith("Atari")):
            additions.append(f"the wrapper {name}({_keywords(arguments)})" if arguments else f"the wrapper {name}")
    if run.entry.get("normalize") or run.entry.get("normalize") == {}:
        additions.append("VecNormalize")
    if run.entry.get("frame_stack") not in (None, 1):
        additions.append(f"a stack of the last {run.entry['frame_stack']} observations")
    return additions


def _environment(run: Record) -> str:
    terms = []
    if run.entry.get("env_kwargs"):
        terms.append(f"made with {_keywords(run.entry['env_kwargs'])}")
    if _additions(run):
        terms.append(f"under {listed(_additions(run))}")
    return f"had an environment {', '.join(terms)}" if terms else ""


def _keywords(arguments: object) -> str:
    if not isinstance(arguments, dict):
        return str(arguments)
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items())


def _sticky_actions(run: Record) -> str:
    if not run.atari:
        return ""
    chance = run.protocol["sticky"]
    when = "in training" if STICKY in run.env_changes else "in training and scoring"
    return f"had sticky actions with probability {chance:g} {when}" if chance else f"had no sticky actions {when}"


def _scoring(run: Record, source: str) -> str:
    unit, lead = "game" if run.atari else "episode", "was scored by the mean raw return of"
    played = counted(len(run.scores[source]), unit)
    if source == DURING:
        return f"{lead} the last evaluation in training, over {played} whose settings were not recorded"
    if source != FINAL:
        return f"{lead} the last {TRAINING_GAMES} training {unit}s (or all, if fewer), exploration included"
    epsilon, cap = run.protocol.get("epsilon"), run.protocol.get("max_steps")
    terms = [
        "an unrecorded epsilon" if epsilon is None else f"epsilon {epsilon:g}",
        "an unrecorded step cap" if cap is None else f"a cap of {cap:,} steps per {unit}",
    ]
    if run.atari:
        terms.append("an opening of random actions" if run.opening else "no opening of random actions")
    changed = f", in an environment changed from that of training by {run.changes}" if run.env_changes else ""
    return f"{lead} the final model over {played}, with {listed(terms)}{changed}"


def _statistics(games: Cells, rankings: list[Ranking]) -> list[str]:
    seeds = max(len(cell.means) for cell in all_cells(games))
    if seeds < MIN_SEEDS:
        means = "We report means over seeds with their standard errors. " if seeds > 1 else ""
        return [f"{means}With fewer than {MIN_SEEDS} finished seeds, we give no confidence intervals for final scores."]
    rivals = any(len(ranking.scores) > 1 and len(ranking.sources) == 1 for ranking in rankings)
    measures = "the interquartile mean (IQM)" + " and the probability of improvement" * rivals
    sentences = [
        f"We report means over seeds with their standard errors and, given at least {MIN_SEEDS} seeds, {measures} "
        f"with 95% percentile intervals from a stratified bootstrap of {RESAMPLES:,} resamples "
        "(Agarwal et al., 2021, arXiv:2108.13264)."
    ]
    if rivals:
        sentences.append("A lead in IQM has a 95% Welch interval, based on the bootstrap's standard errors.")
    return sentences + [text for scale, text in _SCALES.items() if any(each.scale == scale for each in rankings)]


def _software(run: Record) -> str:
    known = [f"{name} {run.versions[name]}" for name in _SOFTWARE if name in run.versions]
    if not known:
        return "used software whose versions were not recorded"
    missing = [name for name in _SOFTWARE if name not in run.versions]
    gaps = f", and left no record of the version of {listed(missing, 'or')}" if missing else ""
    return f"used {listed(known)}{gaps}"
