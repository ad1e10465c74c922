# --algo dtqn: one recipe for every Atari game. docs/results.md has what it scores.
atari: &atari
  policy: CnnPolicy
  env_wrapper:
    - sb3_dtqn.AtariPreprocessing
  frame_stack: 4
  n_timesteps: 300000
  n_envs: 8
  train_freq: 1  # one update for every 8 steps
  batch_size: 32
  learning_rate: lin_8e-4
  buffer_size: 1000000
  learning_starts: 2000
  target_update_interval: 1000
  exploration_fraction: 0.1
  exploration_final_eps: 0.01
  gamma: 0.98
  n_steps: 10
  prioritized_replay: true
  dueling: true
  random_shift: 2
  terminal_value: -3  # a lost life costs as much as three rewards
  loss: hl_gauss
  value_range: [-10, 10]
  n_bins: 61
  callback:
    - sb3_dtqn.EvalEpsilonCallback

# The zoo presses FIRE and then UP to start each life. Asteroids needs neither, and UP sets the ship drifting.
AsteroidsNoFrameskip-v4: &asteroids
  <<: *atari
  env_wrapper:
    - sb3_dtqn.AtariPreprocessing:
        fire_on_reset: false

ALE/Asteroids-v5: *asteroids

# These games have no lives to lose, and a cost for ending would punish the winning point.
PongNoFrameskip-v4: &no_lives
  <<: *atari
  terminal_value: 0

ALE/Pong-v5: *no_lives
BowlingNoFrameskip-v4: *no_lives
ALE/Bowling-v5: *no_lives
BoxingNoFrameskip-v4: *no_lives
ALE/Boxing-v5: *no_lives
CarnivalNoFrameskip-v4: *no_lives
ALE/Carnival-v5: *no_lives
DoubleDunkNoFrameskip-v4: *no_lives
ALE/DoubleDunk-v5: *no_lives
EnduroNoFrameskip-v4: *no_lives
ALE/Enduro-v5: *no_lives
FishingDerbyNoFrameskip-v4: *no_lives
ALE/FishingDerby-v5: *no_lives
FreewayNoFrameskip-v4: *no_lives
ALE/Freeway-v5: *no_lives
IceHockeyNoFrameskip-v4: *no_lives
ALE/IceHockey-v5: *no_lives
JourneyEscapeNoFrameskip-v4: *no_lives
ALE/JourneyEscape-v5: *no_lives
PrivateEyeNoFrameskip-v4: *no_lives
ALE/PrivateEye-v5: *no_lives
SkiingNoFrameskip-v4: *no_lives
ALE/Skiing-v5: *no_lives
TennisNoFrameskip-v4: *no_lives
ALE/Tennis-v5: *no_lives

# Any other environment with discrete actions: see docs/own-environment.md.
default:
  policy: AutoPolicy
  n_timesteps: 200000
  n_envs: 8
  train_freq: 1
  batch_size: 64
  learning_rate: lin_2e-3
  buffer_size: 200000
  learning_starts: 500
  target_update_interval: 500
  exploration_fraction: 0.2
  exploration_final_eps: 0.02
  gamma: 0.98
  n_steps: 5
  loss: hl_gauss
  value_range: auto
  n_bins: 101
  bf16: auto
  callback:
    - sb3_dtqn.EvalEpsilonCallback

# Tasks that need memory: see docs/memory.md.
CartPoleNoVel-v1: &memory
  policy: HistoryPolicy
  env_wrapper:
    - sb3_dtqn.HistoryWrapper:
        context_length: 4
  n_timesteps: 40000
  n_envs: 8
  train_freq: 1
  learning_rate: lin_1e-3  # falling to zero is what keeps a solved task solved
  buffer_size: 100000
  learning_starts: 1000
  target_update_interval: 200
  exploration_fraction: 0.2
  exploration_final_eps: 0.02
  gamma: 0.99
  n_steps: 5
  loss: hl_gauss
  value_range: [0, 110]
  callback:
    - sb3_dtqn.EvalEpsilonCallback

# These two need `pip install popgym` and `--gym-packages popgym`. Each answer is paid at once, so gamma is low.
popgym-RepeatPreviousEasy-v0: &repeat_previous
  <<: *memory
  env_wrapper:
    - sb3_dtqn.HistoryWrapper:
        context_length: 8
  n_timesteps: 12000
  gamma: 0.5
  n_steps: 1
  loss: huber
  value_range: null

popgym-RepeatPreviousMedium-v0:
  <<: *repeat_previous
  env_wrapper:
    - sb3_dtqn.HistoryWrapper:
        context_length: 40
  n_timesteps: 20000
  batch_size: 16

popgym-RepeatFirstEasy-v0:
  <<: *repeat_previous
  env_wrapper:
    - sb3_dtqn.HistoryWrapper:
        context_length: 52
  batch_size: 8
  learning_starts: 500
