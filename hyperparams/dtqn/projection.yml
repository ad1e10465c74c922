# --algo dtqn: the Atari recipe with one token for each frame.
extends: dtqn

atari:
  policy: sb3_dtqn.nets.policies.ProjectionPolicy
