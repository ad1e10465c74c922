# --algo dtqn: the pixel recipe, and the default entry, with the transformer block taken out.
extends: conv.yml

atari:
  policy_kwargs: &no_block
    features_extractor_kwargs:
      depth: 0

default:
  policy_kwargs: *no_block
