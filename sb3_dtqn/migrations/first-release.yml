# --algo dtqn: the first release's Atari recipe, unchanged, for training its models on and for repeating its results.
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
