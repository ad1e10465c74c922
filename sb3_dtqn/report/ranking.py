"""Which configs can be ranked against each other, and on what scale."""

from typing import NamedTuple

from sb3_dtqn.evaluation.published import human_normalised, published
from sb3_dtqn.evaluation.statistics import Scores, balanced_iqm
from sb3_dtqn.report.cells import EMPTY, Cells, poolable, sources_of

RAW, HUMAN, RELATIVE = "score", "human-normalised score", "relative score"
SCALES = {
    RAW: "Scores are the game's own.",
    HUMAN: "A human-normalised score is 0 for random play and 1 for a human.",
    RELATIVE: "These games have no common scale, so a relative score is 0 for a game's worst run and 1 for its best.",
}


class Ranking(NamedTuple):
    """Configs that all have finished runs on the same games."""

    games: Cells
    scale: str
    scores: dict[str, Scores]  # on that scale, by config, best first

    @property
    def sources(self) -> set[str]:
        return sources_of(cell for cells in self.games.values() for cell in cells.values())

    @property
    def subject(self) -> str:
        return next(iter(self.games)) if len(self.games) == 1 else f"{len(self.games)} games"


def rank(games: Cells) -> list[Ranking]:
    """Ranks the configs over all games if possible, else over the games that they share, else game by game."""
    configs = poolable(games)
    done = {env: [name for name in configs if cells.get(name, EMPTY).means] for env, cells in games.items()}
    complete = [name for name, pooled in configs.items() if pooled and all(name in done[env] for env in games)]
    shared = [env for env in games if len(done[env]) == len(configs)]
    if len(games) > 1 and len(complete) >= min(2, len(configs)):
        return [_ranking(games, list(games), complete)]
    if len(shared) > 1 and all(configs.values()):
        return [_ranking(games, shared, list(configs))]
    contested = [env for env in games if len(done[env]) > 1]
    return [_ranking(games, [env], done[env]) for env in contested or games if done[env]]


def _ranking(games: Cells, envs: list[str], configs: list[str]) -> Ranking:
    games = {env: {config: games[env][config] for config in configs} for env in envs}
    scale = RAW if len(envs) == 1 else HUMAN if all(map(published, envs)) else RELATIVE

    def scaled(env: str, means: list[float]) -> list[float]:
        if scale != RELATIVE:
            return [human_normalised(env, mean) for mean in means] if scale == HUMAN else means
        everyone = [mean for cell in games[env].values() for mean in cell.means]
        return [(mean - min(everyone)) / (max(everyone) - min(everyone) or 1) for mean in means]

    scores: dict[str, Scores] = {name: [scaled(env, games[env][name].means) for env in envs] for name in configs}
    return Ranking(games, scale, dict(sorted(scores.items(), key=lambda item: -float(balanced_iqm(item[1])))))
