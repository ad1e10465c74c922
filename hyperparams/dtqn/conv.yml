# --algo dtqn: the Atari recipe with the transformer behind a convolution.
extends: dtqn

atari:
  policy: sb3_dtqn.nets.policies.ConvPolicy
