# --algo dtqn: one recipe for every Atari game. docs/dtqn.md explains it, and docs/results.md has what it scores.
atari:
  policy: sb3_dtqn.nets.policies.PlayerPolicy
  env_wrapper:
    - sb3_dtqn.AtariSprites:
        clip_reward: false
  n_timesteps: 300000
  n_envs: 16
  train_freq: 1
  gradient_steps: 3  # for every 16 steps
  batch_size: 64
  learning_rate: lin_1.5e-3
  buffer_size: 1000000
  learning_starts: 2000
  target_update_interval: 1000
  averaged_target: true
  exploration_fraction: 0.05
  exploration_final_eps: 0.01
  longest_hold: 30
  gamma: 0.993
  n_steps: 5
  annealing_cycles: 3
  gap_weight: 0.5
  online_gap: true
  prioritized_replay: true
  dueling: true
  action_parts: joystick
  lost_life_value: -1  # a lost life costs as much as an average reward
  loss: hl_gauss
  value_range: auto
  n_bins: 51
  callback:
    - sb3_dtqn.EvalEpsilonCallback

# Any other environment with discrete actions: see docs/own-environment.md.
default:
  policy: AutoPolicy
  n_timesteps: 100000
  n_envs: 8
  train_freq: 1
  batch_size: auto
  learning_rate: lin_2e-3
  buffer_size: 200000
  learning_starts: 200
  warm_up_rewards: 3
  target_update_interval: 200
  exploration_fraction: 0.15
  exploration_final_eps: 0.02
  longest_hold: 100
  gamma: 0.99
  n_steps: 3
  gap_weight: 0.3
  online_gap: true
  prioritized_replay: true
  loss: hl_gauss
  value_range: auto
  n_bins: 51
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
