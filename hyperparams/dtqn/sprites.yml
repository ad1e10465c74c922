# --algo dtqn: the Atari recipe, under the name that tells it from the others in a study.
extends: dtqn

atari:
  policy: sb3_dtqn.nets.policies.SpritePolicy
