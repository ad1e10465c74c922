# --algo dtqn: the pixel recipe with the vision transformer.
extends: conv.yml

atari:
  policy: sb3_dtqn.nets.policies.ViTPolicy
