# --algo dqn: the small projection transformer on stock DQN, for any Atari game.
atari:
  policy: sb3_dtqn.nets.policies.StandardisedProjectionPolicy  # or the still background drowns what moves
  env_wrapper:
    - sb3_dtqn.AtariPreprocessing:
        move_on_reset: false
  frame_stack: 4
  n_timesteps: 150000
  n_envs: 8
  train_freq: 1  # one update for every 8 steps
  replay_buffer_class: "__import__('sb3_dtqn').SequentialReplayBuffer"
  buffer_size: 1000000
  learning_rate: lin_8e-4
  batch_size: 32
  gamma: 0.98
  n_steps: 10
  learning_starts: 2000
  target_update_interval: 1000
  exploration_fraction: 0.1
  exploration_final_eps: 0.01
  callback:
    - sb3_dtqn.LossSwitchCallback
    - sb3_dtqn.EvalEpsilonCallback
