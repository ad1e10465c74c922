# --algo dtqn: the Atari recipe with the paper's CNN, at the small size.
extends: dtqn

atari:
  policy: sb3_dtqn.nets.policies.DCQNPolicy
