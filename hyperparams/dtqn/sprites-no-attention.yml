# --algo dtqn: the Atari recipe without attention. A plain mean of the sprites replaces the weighted ones.
extends: dtqn

atari:
  policy_kwargs:
    features_extractor_kwargs:
      attention: false
