"""Settings as people write them: each gives the run that was meant, or an error that says where it went wrong."""

import warnings
from pathlib import Path

import gymnasium as gym
import pytest
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.vec_env import VecCheckNan

from sb3_dtqn import DTQN, DTQNExtractor, SequentialReplayBuffer, make_agent
from sb3_dtqn.agents.checking import make_spec
from sb3_dtqn.config.lookup import read_entry
from sb3_dtqn.config.packaged import packaged
from sb3_dtqn.nets.policies import QPolicy
from sb3_dtqn.runs.folder import RunFolder
from tests.helpers import BREAKOUT, Toy, cli, refused, weights

ENTRY = """\
CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 200
  learning_starts: 100
  exploration_fraction: 0.6
  buffer_size: 5000
"""
TRAIN = ["train", "--algo", "dtqn", "--env", "CartPole-v1", "-conf", "mine.yml", "--eval-freq", -1, "--no-progress"]
RUN = Path("logs/dtqn/CartPole-v1_1")


def config(line="", name="mine.yml"):
    """The entry with that line at its end, which is line 7 unless it replaces one."""
    key = line.split(":")[0] + ":"
    Path(name).write_text("".join(own for own in ENTRY.splitlines(True) if not own.startswith(key)) + line)
    return name


def agent(line, algo="dtqn"):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return make_agent("CartPole-v1", config(line), algo=algo, device="cpu")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("  gamma: 0.9\n  gamma: 0.5", "lines 7 and 8: gamma is given twice"),
        ("\nCartPole-v1: {}", "CartPole-v1 is given twice"),
        ("gamma: 0.5", "line 7: gamma stands outside every entry"),
        ("policy_kwargs:\n  net_arch: [8]", "line 7: policy_kwargs stands outside"),
        ("  gama: 0.5", "line 7: gama is no setting of --algo dtqn. Did you mean gamma?"),
        ("  seed: 3", "line 7: seed is no setting"),
        ("  gamma: 0,99", "line 7: gamma must be a number between 0 and 1"),
        ("  n_timesteps: -5", "line 6: n_timesteps must be"),
        ("  n_timesteps: 1M", "line 6: n_timesteps must be"),
        ("  exploration_final_eps: 10", "line 7: exploration_final_eps must be"),
        ("  double_q: flase", "line 7: double_q must be True or False"),
        ("  double_q: 'false'", "line 7: double_q must be True or False"),
        ("  normalize: 'false'", "line 7: normalize must be"),
        ("  max_grad_norm: -1", "line 7: max_grad_norm must be"),
        ("  train_freq: 0", "line 7: train_freq must be"),
        ("  policy: MLPPolicy", "line 6: policy must be one of"),
        ("  policy_kwargs: {net_ach: [8]}", "line 7: net_ach is no setting of policy_kwargs of QPolicy. Did you"),
        ("  policy_kwargs: {activation_fn: Tanh}", "Tanh"),
        ("  callback: sb3_dtqn.Nope", "line 7: callback names sb3_dtqn.Nope"),
        ("  callback: [{sb3_dtqn.EvalEpsilonCallback: {epsilom: 0}}]", "line 7: epsilom is no setting"),
        ("  callback: [{sb3_dtqn.EvalEpsilonCallback: {epsilon: 7}}]", "line 7: epsilon must lie"),
        ("  env_wrapper:\n    - sb3_dtqn.HistoryWrapper:\n      context_length: 4", "line 7: env_wrapper takes"),
        ("  env_kwargs: {gravity: 3}", "gravity"),
        ("  loss: hl_gauss\n  value_range: [0, 9]\n  callback: sb3_dtqn.DTQNCallback", "leave it out"),
        ("  buffer_size: 1e12", "line 6: buffer_size=1"),
        (
            "  batch_size: 1e9",
            "line 7: batch_size is 1,000,000,000, which would take about 1.0 TB of memory. The limit",
        ),
        ("  n_bins: 1e9", "line 7: n_bins is 1,000,000,000"),
        ("  n_envs: 100000", "line 7: n_envs is 100,000"),
        ("  frame_stack: 1e9", "line 7: frame_stack is"),
        ("  gamma: true", "line 7: gamma must be a number"),
        ("  normalize: {norm_obs: 'false'}", "line 7: norm_obs must be True or False"),
        ("  env_kwargs: {sutton_barto_reward: flase}", "line 7: sutton_barto_reward must be True or False"),
        ("  replay_buffer_kwargs: {gama: 1}", "line 7: a setting can't be used"),
        ("  n_envs: 2\n  train_freq: [1, episode]", "line 8: train_freq can count episodes only"),
        ("  <<: {tau: 0.5,\n    tau: 0.7}", "lines 7 and 8: tau is given twice"),
        ("extends: mine.yml", "line 7: extends leads back"),
        ("extends:", "line 7: extends is empty"),
        ("extends: nothing", "line 7: There is no config file 'nothing'"),
    ],
)
def test_a_bad_setting_is_named_with_its_line_before_anything_is_made(line, message, capsys):
    config(line)
    error = refused(capsys, *TRAIN)
    assert "mine.yml" in error and message in error and not Path("logs").exists()


def test_sb3s_buffer_has_a_limit_too():
    with pytest.raises(
        ValueError, match=r"line 6: buffer_size=1000000000000, in SB3's buffer, would take about 16.0 TB"
    ):
        agent("  buffer_size: 1e12", "dqn")


@pytest.mark.parametrize(
    ("line", "read", "expected"),
    [
        ("  loss: hl_gauss\n  value_range: (0, 10)", lambda model: model.learner.objective.bounds, (0, 10)),
        ("  buffer_size: 5,000", lambda model: model.replay_buffer.buffer_size, 5000),
        ("  batch_size: 6.4e1", lambda model: model.batch_size, 64),
        ("  train_freq: (2, 'step')", lambda model: model.train_freq.frequency, 2),
        ("  learning_rate: '1e-3'", lambda model: model.lr_schedule(1), 0.001),
        ("  dueling: no", lambda model: model.q_net.dueling, False),
        ("  frame_stack: None", lambda model: model.observation_space.shape, (4,)),
        ("  policy_kwargs:\n    net_arch: (8, 9)", lambda model: list(model.q_net.net_arch), [8, 9]),
        ("  policy_kwargs: {activation_fn: torch.nn.ELU}", lambda model: model.q_net.activation_fn, th.nn.ELU),
        (
            "  replay_buffer_class: sb3_dtqn.SequentialReplayBuffer",
            lambda m: type(m.replay_buffer),
            SequentialReplayBuffer,
        ),
        ("Acrobot-v1: {tau: 0.5, tau: 0.7}", lambda model: model.tau, 1),
        (
            "  env_wrapper:\n  - gymnasium.wrappers.ReshapeObservation:\n      shape: (2, 2)",
            lambda model: model.observation_space.shape,
            (2, 2),
        ),
        ("gamma: &gamma 0.5", lambda model: model.gamma, 0.99),
    ],
)
def test_a_setting_as_people_type_it_means_what_they_meant(line, read, expected):
    assert read(agent(line).learn(200)) == expected


@pytest.mark.parametrize("algo", ["dtqn", "dqn", "qrdqn"])
def test_no_clipping(algo):
    def trained(limit):
        config(f"  max_grad_norm: {limit}")
        return make_agent("CartPole-v1", "mine.yml", 0, algo=algo).learn(200).policy.parameters_to_vector()

    assert (trained("null") == trained(1e9)).all()


def test_an_extractor_is_named_under_policy_kwargs():
    Path("mine.yml").write_text(
        "extends: dtqn/conv\natari:\n  policy_kwargs:\n    features_extractor_class: sb3_dtqn.DTQNExtractor"
    )
    assert type(make_agent(BREAKOUT, "mine.yml", n_envs=1).q_net.features_extractor) is DTQNExtractor


@pytest.mark.parametrize("name", ["C.YML", "c.Yaml", "c.txt"])
def test_a_configs_suffix_changes_nothing(name):
    assert make_spec("CartPole-v1", config("  gamma: 0.5", name), "dtqn").entry.gamma == 0.5


def test_a_python_config():
    Path("mine.py").write_text("hyperparams = {'default': dict(policy='MlpPolicy', n_timesteps=9, learning_rate=abs)}")
    assert make_agent("CartPole-v1", "mine.py", algo="dqn").lr_schedule(0.25) == 0.25


def test_an_entry_that_nearly_names_the_environment():
    Path("mine.yml").write_text("default: {policy: MlpPolicy, n_timesteps: 9}\nCartpole-v1: {gamma: 0.5}")
    with pytest.raises(ValueError, match=r"line 2: the entry Cartpole-v1 .* Did you mean CartPole-v1"):
        make_spec("CartPole-v1", "mine.yml", "dtqn")
    Path("mine.yml").write_text("default: {policy: MlpPolicy, n_timesteps: 9}\nCartPol-v1: {gamma: 0.5}")
    with pytest.warns(UserWarning, match="Did you mean CartPole-v1"):
        make_spec("CartPole-v1", "mine.yml", "dtqn")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("  n_timesteps: 50", "No update will run: all 50 steps fall within learning_starts=100"),
        ("  exploration_fraction: 0.1", "Exploration is spent before the first update"),
        ("  n_bins: 11", "n_bins=11 has no effect without loss='hl_gauss'"),
        ("  priority_alpha: 0.7", "priority_alpha=0.7 has no effect"),
        ("  gamma: 0.5\n  gamma: 0.5", "gamma is given twice"),
        ("  policy_kwargs: {net_arch: [8]}\n  policy_kwargs: {net_arch: [8]}", "policy_kwargs is given twice"),
        ("  gradient_steps: 0", "No update will run"),
        ("author: me", "author stands outside every entry"),
    ],
)
def test_a_harmless_oddity_gets_a_warning(line, message):
    config(line)
    with pytest.warns(UserWarning, match=message):
        cli(*TRAIN)
    assert (RUN / "CartPole-v1.zip").exists()


def test_stock_dqn_warns_of_a_run_too_short():
    config("  n_timesteps: 50")
    with pytest.warns(UserWarning, match="No update will run"):
        cli(*TRAIN, "--algo", "dqn")
    with pytest.warns(UserWarning, match="No update will run"):
        make_agent("CartPole-v1", "mine.yml", algo="dqn").learn(50)


@pytest.mark.parametrize("algo", ["dtqn", "dqn", "qrdqn"])
def test_a_falling_rate_stops_at_zero(algo):
    assert agent("  learning_rate: lin_1e-3", algo).learn(203).policy.optimizer.param_groups[0]["lr"] == 0


def test_a_wrapper_that_skips_frames_again_is_pointed_out():
    small = dict(hyperparams=dict(buffer_size=10))
    with pytest.warns(UserWarning, match="16 frames"):
        make_spec("ALE/Breakout-v5", "zoo/dqn", **small)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*frames")
        make_spec("ALE/Breakout-v5", "zoo/dqn", env_kwargs=dict(frameskip=1), **small)
        make_spec("ALE/Breakout-v5", "dqn/vit", **small)


def test_qrdqn_takes_a_dqn_configs_network():
    with pytest.warns(UserWarning, match="LossSwitchCallback is left out"):
        cli("train", "--algo", "qrdqn", "-conf", "dqn/vit", "--env", BREAKOUT, "-n", 12, "-params", "learning_starts:4")
    run = RunFolder(f"logs/qrdqn/{BREAKOUT}_1")
    model = run.load_model(run.final_model)
    assert (type(model.quantile_net.features_extractor), model.quantile_net.net_arch) == (DTQNExtractor, [])
    assert model._n_updates == 2


def test_a_run_from_a_model_records_that_models_network(capsys):
    DTQN("MlpPolicy", "CartPole-v1", policy_kwargs=dict(net_arch=[7], activation_fn=th.nn.Tanh)).save("seven")
    config("  policy: sb3_dtqn.nets.policies.ViTPolicy")
    with pytest.warns(UserWarning, match="No update will run"), pytest.warns(UserWarning, match="not the config's"):
        cli(*TRAIN, "-i", "seven.zip", "-n", 20)
    recorded = RunFolder(RUN).config
    assert recorded["policy"] == "sb3_dtqn.nets.policies.QPolicy"
    assert recorded["policy_kwargs"] == dict(net_arch=[7], activation_fn="torch.nn.modules.activation.Tanh")

    config("  policy_kwargs: dict(net_arch=[8])")
    assert "line 7: policy_kwargs asks for net_arch=[8], but seven.zip has [7]" in refused(
        capsys, *TRAIN, "-i", "seven.zip"
    )
    cli(*TRAIN, "-i", "seven.zip", "-params", "policy_kwargs:dict(net_arch=[7])")


@pytest.mark.filterwarnings("ignore:Exploration is spent", "ignore:`n_steps=")
@pytest.mark.parametrize(
    ("env", "name", "steps"), [(BREAKOUT, "dtqn", 96), (BREAKOUT, "dqn/vit", 48), ("CartPoleNoVel-v1", "dtqn", 96)]
)
@pytest.mark.slow
def test_make_agent_learns_the_commands_weights(env, name, steps):
    cli("train", "--env", env, "-conf", name, "--seed", 3, "-n", steps, "-params", "learning_starts:32")
    run = RunFolder(next(Path("logs").glob("*/*")))
    model = make_agent(env, name, seed=3, learning_starts=32)
    before = weights(model)
    assert th.equal(weights(model.learn(steps)), weights(run.load_model(run.final_model)))
    assert not th.equal(weights(model), before)


def test_make_agent_runs_the_configs_callbacks_and_saves_none():
    model, calls = agent("  callback: sb3_dtqn.LossSwitchCallback", "dqn"), []
    model.learn(120, lambda *_: calls.append(1) or True)
    assert (type(model), model.loss_switch.updates, len(calls)) == (DQN, 5, 120)
    model.save("model")
    assert DQN.load("model", model.env).learn(120).loss_switch.updates == 5
    assert sorted(path.name for path in Path().iterdir()) == ["mine.yml", "model.zip"]


@pytest.mark.parametrize(
    "own", ["atari:\n  gamma:0.5", "atari:\n  - gamma: 0.5", f"atari: {{gamma: 0.5}}\n{BREAKOUT}:"]
)
def test_a_malformed_entry_doesnt_leave_the_config_that_it_extends_to_run(own):
    Path("mine.yml").write_text(f"extends: dtqn\n{own}")
    with pytest.raises(ValueError, match="needs settings beneath it"):
        read_entry(Path("mine.yml"), BREAKOUT)


def test_extends_gives_the_algorithm_and_an_entry_that_does_not_apply_is_pointed_out():
    Path("dtqn").mkdir()
    Path("dtqn/mine.yml").write_text("extends: dqn/dcqn\natrai: {gamma: 0.5}")
    with pytest.warns(UserWarning, match="changes nothing for Breakout"):
        assert make_spec(BREAKOUT, "dtqn/mine.yml").algo == "dqn"


@pytest.mark.parametrize("algo", ["dqn", "qrdqn", "ppo"])
def test_stock_algorithms_are_refused_actions_that_start_elsewhere(algo, monkeypatch):
    env = Toy()
    env.action_space = gym.spaces.Discrete(3, start=1)
    monkeypatch.setitem(gym.registry, "FromOne-v0", gym.envs.registration.EnvSpec("FromOne-v0", lambda: env))
    Path("mine.yml").write_text("default: {policy: MlpPolicy, n_timesteps: 9}")
    with pytest.raises(ValueError, match="plays actions from 0"):
        make_spec("FromOne-v0", "mine.yml", algo)


def test_stock_dqn_is_told_which_buffer_takes_a_normalised_stack():
    with pytest.raises(ValueError, match=r"line 7: .* add replay_buffer_class"):
        agent("  normalize: true\n  frame_stack: 4", "dqn")
    own_buffer = "  normalize: true\n  frame_stack: 4\n  replay_buffer_class: sb3_dtqn.SequentialReplayBuffer"
    assert agent(own_buffer, "dqn").learn(200)._n_updates == 25


class Tagged(QPolicy):
    def __init__(self, *args, **kwargs):
        tag = kwargs.pop("tag")
        super().__init__(*args, **kwargs)
        self.tag = tag


def test_own_classes_get_their_arguments_untouched():
    config("  policy_kwargs: {tag: 'None'}")
    model = make_agent(
        "CartPole-v1", "mine.yml", algo="dtqn", policy="tests.agents.test_checking.Tagged", vec_env_wrapper=VecCheckNan
    )
    assert model.policy.tag == "None" and isinstance(model.env, VecCheckNan)


def test_a_schedule_that_could_not_be_read_back_is_refused(capsys):
    config()
    assert "learning_rate can't be stored" in refused(capsys, *TRAIN, "-params", "learning_rate:lambda left: left")
    assert not Path("logs").exists()


def test_a_spec_cannot_change():
    overrides = dict(policy_kwargs=dict(net_arch=[8]))
    spec = make_spec("CartPole-v1", config(), "dtqn", hyperparams=overrides)
    overrides["policy_kwargs"]["net_arch"].append(9)
    spec.entry.given["policy_kwargs"]["net_arch"].append(9)
    assert spec.entry.policy_kwargs == dict(net_arch=[8])
    with pytest.raises(ValueError, match="frozen"):
        spec.seed = 1
    with pytest.raises(ValueError, match="frozen"):
        spec.entry.gamma = 1


def test_a_config_extends_another():
    Path("sub").mkdir()
    Path("sub/middle.yml").write_text("extends: paper/vit\natari: {gamma: 0.5, policy_kwargs: {net_arch: [8]}}")
    Path("sub/top.yml").write_text("extends: middle.yml\natari: {tau: 0.1, policy_kwargs: {dueling: true}}")
    entry = read_entry(Path("sub/top.yml"), "AsteroidsNoFrameskip-v4")[0]
    assert [entry[key] for key in ("gamma", "tau", "target_update_interval")] == [0.5, 0.1, 100]
    assert entry["policy_kwargs"] == dict(net_arch=[8], dueling=True)


@pytest.mark.parametrize("name", [name for name in packaged() if not name.startswith("paper")])
def test_every_packaged_config_passes_without_a_warning(name):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.filterwarnings("ignore", "`n_steps=")
        spec = make_spec(BREAKOUT, name, hyperparams={} if name == "zoo/ppo" else dict(buffer_size=10))
    assert spec.algo == (name.split("/")[1] if name.startswith("zoo") else name.split("/")[0])
