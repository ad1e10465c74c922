# --algo dtqn: the Atari recipe, under the name that tells it from the others in a study.
extends: dtqn

atari:  # an entry of its own, so that naming this config for another environment gives a warning
  policy: sb3_dtqn.nets.policies.PlayerPolicy
