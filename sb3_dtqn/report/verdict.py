"""A report's opening: who won, by how much, and whether the seeds can tell."""

from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

from sb3_dtqn.evaluation.control import drops_clearly
from sb3_dtqn.evaluation.statistics import MIN_SEEDS, balanced_iqm, iqm_lead, number
from sb3_dtqn.report.cells import Cells, poolable
from sb3_dtqn.report.formats import span
from sb3_dtqn.report.ranking import Ranking
from sb3_dtqn.report.record import FINAL, Record
from sb3_dtqn.report.wording import listed

_NAMES = 6  # a longer list would push the figure off the first screen
_UNEVEN = 1.5  # seeds of a timed run differ in steps by this factor only if the computer's speed changed


class Verdict(NamedTuple):
    headline: str
    reasons: list[str]
    cautions: list[str]


def judge(ranking: Ranking, games: Cells) -> Verdict:
    """Writes the verdict on one ranking. ``games`` is the whole report, of which the ranking may cover only a part."""
    where = f"{'on' if len(ranking.games) == 1 else 'across'} {ranking.subject}"
    if len(ranking.sources) > 1:
        reason = f"Their scores are of different kinds: {_listed(sorted(ranking.sources))}."
        remedy = "To score each run's final model in the same way, use: sb3-dtqn eval RUN --json RUN/scores.json"
        return Verdict(f"The runs {where} can't be ranked", [reason, remedy], [])

    iqm = {config: float(balanced_iqm(scores)) for config, scores in ranking.scores.items()}
    first, *others = iqm
    cautions = [_budget(ranking), *_cautions(ranking, games)]
    measure = f"interquartile mean (IQM) of its {ranking.scale}s is {number(iqm[first])}"
    if not others:
        return Verdict(f"{first} is the only config to rank {where}", [f"The {measure}."], cautions)

    second = others[0]
    if tied := [config for config in others if iqm[config] == iqm[first]]:
        return Verdict(f"{_listed([first, *tied])} are level {where}", [f"For each, the {measure}."], cautions)
    margin = f"The {measure}, which is {number(iqm[first] - iqm[second])} above {second} at {number(iqm[second])}."
    leads = {config: iqm_lead(ranking.scores[first], ranking.scores[config]) for config in others}
    beaten = [config for config, lead in leads.items() if lead and lead.low > 0]
    if (lead := leads[second]) is None:
        certainty = f"Telling a lead from luck takes at least {MIN_SEEDS} finished seeds of both on each game."
    else:
        luck = "wholly above zero" if second in beaten else "so it may be luck"
        certainty = f"The 95% interval of that lead is {number(lead.low)} to {number(lead.high)}, {luck}."
    if beaten == others:
        return Verdict(
            f"{first} leads {where}, and the 95% interval of its lead is above zero", [margin, certainty], cautions
        )
    if beaten:
        rest = [config for config in others if config not in beaten]
        certainty += f" The seeds put it ahead of {_listed(beaten)}, but can't tell it from {_listed(rest, 'or')}."
    return Verdict(f"{first} leads {where}, but the seeds can't tell that it is best", [margin, certainty], cautions)


def _budget(ranking: Ranking) -> str:
    cells = [cell for cells in ranking.games.values() for cell in cells.values()]
    runs, seeds = [run for cell in cells for run in cell.scored], span(len(cell.means) for cell in cells)
    budget = f"{span(run.steps for run in runs)} steps"
    if len(clocks := {run.clock for run in runs}) == 1 and all(run.seconds for run in runs):
        budget += f" in {span(run.seconds / 60 for run in runs)} minutes of {clocks.pop()} time"
    return f"Each config has {seeds} finished seed{'s' * (seeds != '1')} a game, and a run trained for {budget}."


def _cautions(ranking: Ranking, games: Cells) -> list[str]:
    cautions, first = [], next(iter(ranking.scores))
    leader = {env: cells[first] for env, cells in ranking.games.items()}
    blind = [
        env
        for env, cell in leader.items()
        if any(player.mean >= fmean(cell.means) for player in cell.blind_players.values())
    ]
    if blind:
        cautions.append(
            f"A player that never looks at the screen does at least as well as {first} on {_listed(blind)}."
        )
    if unseen := [env for env, cell in leader.items() if not all(map(_needs_the_screen, cell.scored))]:
        cautions.append(
            f"Some runs of {first} don't do clearly worse when kept from seeing the game, on {_listed(unseen)}."
        )
    ranked = [(config, cell) for cells in ranking.games.values() for config, cell in cells.items()]
    if held := dict.fromkeys(config for config, cell in ranked if any(run.collapsed for run in cell.scored)):
        cautions.append(f"Some runs of {_listed(held)} have collapsed onto a single action.")
    steps = [(config, [run.steps for run in cell.scored]) for config, cell in ranked if cell.scored]
    if uneven := dict.fromkeys(config for config, counts in steps if max(counts) > _UNEVEN * min(counts)):
        cautions.append(f"Some seeds of {_listed(uneven)} had over {_UNEVEN} times the steps of others on one game.")
    if FINAL not in ranking.sources:
        cautions.append(f"The scores come from the {min(ranking.sources)} of each run, not from its final model.")
    rivals = poolable(games if len(ranking.games) > 1 else {env: games[env] for env in ranking.games})
    absent = [config for config in rivals if config not in ranking.scores]
    absent += [env for env in games if env not in ranking.games and len(ranking.games) > 1]
    if absent:
        cautions.append(f"Left out for want of finished runs with the same settings: {_listed(absent)}.")
    return cautions


def _needs_the_screen(run: Record) -> bool:
    """Whether the run scores clearly worse under each control. It is also true if too few games were played to tell."""
    scores = run.scores.get(FINAL, [])
    return all(min(len(scores), len(other)) < 2 or drops_clearly(scores, other) for other in run.controls.values())


def _listed(names: Iterable[str], word: str = "and") -> str:
    names = list(names)
    shown = names if len(names) <= _NAMES else [*names[: _NAMES - 1], f"{len(names) - _NAMES + 1} others"]
    return listed(shown, word)
