!!python/object/apply:collections.OrderedDict
- - - action_parts
    - joystick
  - - batch_size
    - 64
  - - bf16
    - auto
  - - buffer_size
    - 1000000
  - - callback
    - - sb3_dtqn.EvalEpsilonCallback
  - - dueling
    - true
  - - env_wrapper
    - - sb3_dtqn.AtariPreprocessing:
          clip_reward: false
          move_on_reset: false
          show_action: true
  - - exploration_final_eps
    - 0.01
  - - exploration_fraction
    - 0.05
  - - frame_stack
    - 4
  - - gamma
    - 0.99
  - - habit_noise
    - 0.7
  - - learning_rate
    - lin_1e-3
  - - learning_starts
    - 2000
  - - loss
    - hl_gauss
  - - lost_life_value
    - -3
  - - n_bins
    - 101
  - - n_envs
    - 16
  - - n_steps
    - 10
  - - n_timesteps
    - 300000
  - - policy
    - sb3_dtqn.nets.policies.ConvPolicy
  - - policy_kwargs
    - features_extractor_kwargs:
        patch_size: 2
        width: 32
  - - prioritized_replay
    - true
  - - random_shift
    - 2
  - - target_update_interval
    - 1000
  - - train_freq
    - 1
  - - value_range
    - auto
