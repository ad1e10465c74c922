# --algo dtqn: the Atari recipe without attention. Each sprite passes the feed-forward net alone, and they are pooled.
extends: dtqn

atari:
  policy_kwargs:
    features_extractor_kwargs:
      attention: false
