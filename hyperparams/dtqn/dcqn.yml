# --algo dtqn: the pixel recipe with the paper's CNN, at the small size.
extends: conv.yml

atari:
  policy: sb3_dtqn.nets.policies.DCQNPolicy
