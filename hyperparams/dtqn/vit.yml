# --algo dtqn: the Atari recipe with the vision transformer.
extends: dtqn

atari:
  policy: sb3_dtqn.nets.policies.ViTPolicy
