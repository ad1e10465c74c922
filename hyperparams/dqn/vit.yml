# --algo dqn: the small vision transformer on stock DQN, for any Atari game.
atari: &atari
  policy: sb3_dtqn.nets.policies.ViTPolicy
  env_wrapper:
    - sb3_dtqn.AtariPreprocessing
  frame_stack: 4
  n_timesteps: 1000000
  replay_buffer_class: "__import__('sb3_dtqn').SequentialReplayBuffer"
  buffer_size: 1000000
  learning_rate: !!float 2.5e-4
  batch_size: 32
  train_freq: 4
  learning_starts: 2000
  target_update_interval: 1000
  exploration_fraction: 0.1
  exploration_final_eps: 0.01
  callback:
    - sb3_dtqn.LossSwitchCallback
    - sb3_dtqn.EvalEpsilonCallback

# The zoo presses FIRE and then UP to start each life. Asteroids needs neither, and UP sets the ship drifting.
AsteroidsNoFrameskip-v4: &asteroids
  <<: *atari
  env_wrapper:
    - sb3_dtqn.AtariPreprocessing:
        fire_on_reset: false

ALE/Asteroids-v5: *asteroids
