# --algo dqn: the paper's vision transformer at its full size, under its protocol (see docs/paper.md).
atari: &atari
  policy: sb3_dtqn.nets.policies.PaperViTPolicy
  env_wrapper:
    - sb3_dtqn.AtariPreprocessing:
        preprocessing: paper
  frame_stack: 4
  n_timesteps: 50000000  # a ceiling: StopTrainingOnGames ends the run
  replay_buffer_class: "__import__('sb3_dtqn').SequentialReplayBuffer"
  buffer_size: 1000000
  learning_rate: !!float 1e-4
  gamma: 0.99
  batch_size: 32
  train_freq: 4
  learning_starts: 1000
  target_update_interval: 500
  callback:
    - sb3_dtqn.DTQNCallback
    - sb3_dtqn.EpisodeEvalCallback:
        eval_freq: 500
        n_eval_episodes: 5
        epsilon: 0.0
    - sb3_dtqn.StopTrainingOnGames:
        max_episodes: 10000
    - sb3_dtqn.EvalEpsilonCallback

AsteroidsNoFrameskip-v4: &asteroids
  <<: *atari
  target_update_interval: 100

ALE/Asteroids-v5: *asteroids
