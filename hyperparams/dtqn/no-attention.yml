# --algo dtqn: the recipe with its transformer block taken out.
extends: dtqn

atari:
  policy_kwargs: &no_block
    features_extractor_kwargs:
      depth: 0

default:
  policy_kwargs: *no_block
