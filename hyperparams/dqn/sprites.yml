# --algo dqn: the transformer on sprites with stock DQN, for any Atari game.
atari:
  policy: sb3_dtqn.nets.policies.SpritePolicy
  env_wrapper:
    - sb3_dtqn.AtariSprites
  n_timesteps: 150000
  n_envs: 16
  train_freq: 1  # one update for every 16 steps
  replay_buffer_class: "__import__('sb3_dtqn').SequentialReplayBuffer"
  buffer_size: 1000000
  learning_rate: lin_1e-3
  batch_size: 64
  gamma: 0.98
  n_steps: 7
  learning_starts: 2000
  target_update_interval: 1000
  exploration_fraction: 0.1
  exploration_final_eps: 0.01
  callback:
    - sb3_dtqn.LossSwitchCallback
    - sb3_dtqn.EvalEpsilonCallback
