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
