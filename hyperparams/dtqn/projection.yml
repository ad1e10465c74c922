# --algo dtqn: the pixel recipe with one token for each frame.
extends: conv.yml

atari:
  policy: sb3_dtqn.nets.policies.StandardisedProjectionPolicy
