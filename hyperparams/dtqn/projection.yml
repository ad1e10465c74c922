# --algo dtqn: the pixel recipe with one token for each frame.
extends: conv.yml

atari:
  policy: sb3_dtqn.nets.policies.ProjectionPolicy
  policy_kwargs:
    features_extractor_kwargs:
      standardise: true
