"""The public names, which `sb3_dtqn` itself offers."""

from sb3_dtqn.callbacks.checkpoint import ResumableCheckpointCallback
from sb3_dtqn.callbacks.epsilon import EpisodeEpsilonCallback, EvalEpsilonCallback
from sb3_dtqn.callbacks.evaluation import EpisodeEvalCallback
from sb3_dtqn.callbacks.games import StopTrainingOnGames
from sb3_dtqn.callbacks.loss_switch import DTQNCallback, LossSwitchCallback
from sb3_dtqn.callbacks.minutes import StopTrainingOnMinutes
from sb3_dtqn.checkpoints.state import load_checkpoint
from sb3_dtqn.checks import DivergenceError
from sb3_dtqn.envs.atari import AtariPreprocessing
from sb3_dtqn.envs.history import HistoryWrapper
from sb3_dtqn.envs.make import make_atari
from sb3_dtqn.envs.repeat_penalty import VecRepeatPenalty
from sb3_dtqn.envs.sprites import AtariSprites
from sb3_dtqn.envs.usable import usable_observations
from sb3_dtqn.learning.dtqn import DTQN
from sb3_dtqn.learning.objectives import Objective
from sb3_dtqn.nets.auto import AutoPolicy
from sb3_dtqn.nets.custom import TokenDTQNExtractor
from sb3_dtqn.nets.extractors import ConvDTQNExtractor, DCQNExtractor, DTQNExtractor, ProjectionDTQNExtractor
from sb3_dtqn.nets.sprites import SpriteDTQNExtractor
from sb3_dtqn.nets.structured import DictDTQNExtractor, GridDTQNExtractor, RowDTQNExtractor, VectorExtractor
from sb3_dtqn.replay.buffer import SequentialReplayBuffer
from sb3_dtqn.zoo.agent import make_agent
from sb3_dtqn.zoo.load import load_agent

__all__ = [
    "DTQN",
    "AtariPreprocessing",
    "AtariSprites",
    "AutoPolicy",
    "ConvDTQNExtractor",
    "DCQNExtractor",
    "DTQNCallback",
    "DTQNExtractor",
    "DictDTQNExtractor",
    "DivergenceError",
    "EpisodeEpsilonCallback",
    "EpisodeEvalCallback",
    "EvalEpsilonCallback",
    "GridDTQNExtractor",
    "HistoryWrapper",
    "LossSwitchCallback",
    "Objective",
    "ProjectionDTQNExtractor",
    "ResumableCheckpointCallback",
    "RowDTQNExtractor",
    "SequentialReplayBuffer",
    "SpriteDTQNExtractor",
    "StopTrainingOnGames",
    "StopTrainingOnMinutes",
    "TokenDTQNExtractor",
    "VecRepeatPenalty",
    "VectorExtractor",
    "load_agent",
    "load_checkpoint",
    "make_agent",
    "make_atari",
    "usable_observations",
]
