# --algo dtqn: the Atari recipe for pixels, with the transformer behind a convolution.
extends: dtqn

atari:
  policy: sb3_dtqn.nets.policies.ConvPolicy
  env_wrapper:
    - sb3_dtqn.AtariPreprocessing:
        clip_reward: false
        move_on_reset: false
        show_action: true
  frame_stack: 4
  n_timesteps: 300000
  n_envs: 16
  train_freq: 1
  gradient_steps: 1  # for every 16 steps
  batch_size: 64
  learning_rate: lin_1e-3
  buffer_size: 1000000
  learning_starts: 2000
  target_update_interval: 1000
  averaged_target: false
  exploration_fraction: 0.05
  exploration_final_eps: 0.01
  longest_hold: 1
  gamma: 0.99
  n_steps: 10
  annealing_cycles: 0
  gap_weight: 0
  online_gap: false
  prioritized_replay: true
  dueling: true
  action_parts: joystick
  habit_noise: 0.7
  random_shift: 2
  lost_life_value: -3  # a lost life costs as much as three average rewards
  loss: hl_gauss
  value_range: auto
  n_bins: 101
  bf16: auto
