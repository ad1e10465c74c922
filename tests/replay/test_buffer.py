import copy
import errno
import gc
import pickle
import tracemalloc

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import QRDQN
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dtqn import SequentialReplayBuffer, make_atari
from sb3_dtqn.replay import buffer as buffer_module
from tests.helpers import BREAKOUT, Toy, images, small, weights

ACTIONS = spaces.Discrete(5)
STACK = images(4, 16, 16)
# A space, and the axis and distance that its observations slide by (0: they don't).
KINDS = {
    "stack": (STACK, 0, 1),
    "colour stack": (images(6, 16, 16), 0, 3),
    "channels last": (images(16, 16, 4), 2, 1),
    "gymnasium stack": (images(3, 16, 16, 1), 0, 1),
    "colour image": (images(3, 16, 16), 0, 0),
    "long vector": (spaces.Box(-1, 1, (200,), np.float64), 0, 0),
    "vector": (spaces.Box(-1, 1, (3,)), 0, 0),
    "discrete": (spaces.Discrete(7), 0, 0),
    "dict": (spaces.Dict(image=STACK, vector=spaces.Box(-1, 1, (2,)), card=spaces.Discrete(3)), 0, 0),
}


def experience(kind, n_envs, n_steps, random):
    """The arguments of ``add``, over episodes of random lengths that end or are cut."""
    space, axis, slide = KINDS[kind]
    space.seed(int(random.integers(1000)))

    def advance(old):
        if not slide:
            return space.sample()
        if random.random() < 0.1:
            return old  # a frozen screen
        return np.concatenate([np.delete(old, range(slide), axis), space.sample().take(range(slide), axis)], axis)

    def first():
        return advance(np.zeros(space.shape, space.dtype) if slide else None)

    def batch(each):
        return {key: np.stack([one[key] for one in each]) for key in space} if kind == "dict" else np.stack(each)

    current, ending = [first() for _ in range(n_envs)], random.choice([0.02, 0.2, 0.6])
    for _ in range(n_steps):
        following, done = [advance(old) for old in current], random.random(n_envs) < ending
        infos = [{"TimeLimit.truncated": over and random.random() < 0.5} for over in done]
        yield batch(current), batch(following), random.integers(5, size=n_envs), random.normal(size=n_envs), done, infos
        current = [first() if over else new for over, new in zip(done, following, strict=True)]


def assert_same_bytes(ours, theirs):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        assert_same_bytes(tuple(ours.values()), tuple(theirs[key] for key in ours))
    elif isinstance(theirs, tuple):
        for mine, other in zip(ours, theirs, strict=True):
            assert_same_bytes(mine, other)
    elif theirs is None:
        assert ours is None
    else:
        assert (ours.dtype, ours.shape, ours.numpy(force=True).tobytes()) == (
            theirs.dtype,
            theirs.shape,
            theirs.numpy(force=True).tobytes(),
        )


def assert_same_samples(*buffers, seed=0):
    samples = []
    for buffer in buffers:
        np.random.seed(seed)
        samples.append(buffer.sample(64))
    assert_same_bytes(*samples)


def filled(kind="stack", size=50, steps=80, n_envs=1, **kwargs):
    buffer = SequentialReplayBuffer(size, KINDS[kind][0], ACTIONS, "cpu", n_envs, **kwargs)
    for step in experience(kind, n_envs, steps, np.random.default_rng(0)):
        buffer.add(*step)
    return buffer


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_matches_sb3s_buffers(kind, seed):
    random = np.random.default_rng([seed, len(kind)])
    n_envs, size = int(random.integers(1, 5)), int(random.choice([1, 7, 40, 150]))
    n_steps = 1 if kind == "dict" or seed % 2 else int(random.integers(2, 7))
    arguments = (size, KINDS[kind][0], ACTIONS, "cpu", n_envs)
    ours = SequentialReplayBuffer(*arguments, n_steps=n_steps, gamma=0.9)
    if n_steps > 1:
        theirs = NStepReplayBuffer(*arguments, n_steps=n_steps, gamma=0.9)
    else:
        theirs = (DictReplayBuffer if kind == "dict" else ReplayBuffer)(*arguments)
    for number, step in enumerate(experience(kind, n_envs, 3 * ours.buffer_size + 5, random)):
        ours.add(*step)
        theirs.add(*step)
        assert (ours.pos, ours.full, ours.size()) == (theirs.pos, theirs.full, theirs.size())
        if random.random() < 0.05:
            ours = pickle.loads(pickle.dumps(ours, protocol=5))
            ours.device = th.device("cpu")
        if random.random() < 0.2:
            assert_same_samples(ours, theirs, seed=number)
    assert_same_samples(ours, theirs)


def numbered(size, steps, limit=5, **kwargs):
    """Observation n leads to n + 1 with reward 1. Episodes start at 0, 100, 200... and last ``limit`` steps."""
    buffer = SequentialReplayBuffer(size, spaces.Box(0, 1e4, (4, 8, 8)), ACTIONS, "cpu", **kwargs)
    for step in range(steps):
        number, over = 100 * (step // limit) + step % limit, step % limit == limit - 1
        stacks = [np.full((1, 4, 8, 8), value) for value in (number, number + 1)]
        buffer.add(*stacks, np.array([1]), np.ones(1), np.array([over]), [{"TimeLimit.truncated": over}])
    return buffer


def numbers(observations):
    return observations[..., 0, 0, 0].int().tolist()


def test_returns_stop_at_time_limits_and_the_write_head():
    batch = numbered(12, 18, n_steps=3, gamma=0.5).sample(300)
    columns = numbers(batch.observations), numbers(batch.next_observations), *(x[:, 0].tolist() for x in batch[4:])
    assert set(zip(*columns, strict=True)) == {
        *[(first, first + 3, 1.75, 0.125) for first in (101, 102, 200, 201, 202, 300)],
        *[(first, first + 2, 1.5, 0.25) for first in (103, 203, 301)],
        *[(first, first + 1, 1.0, 0.5) for first in (104, 204, 302)],
    }
    assert not batch.dones.any()
    assert numbered(12, 18, handle_timeout_termination=False).sample(300).dones.any()


def test_a_reset_without_done_also_ends_a_return():
    buffer = numbered(12, 2, n_steps=3)
    buffer.add(np.full((1, 4, 8, 8), 50), np.full((1, 4, 8, 8), 51), np.array([0]), np.ones(1), np.array([False]), [{}])
    batch = buffer.sample(100)
    assert set(zip(numbers(batch.observations), numbers(batch.next_observations), strict=True)) == {
        (0, 2),
        (1, 2),
        (50, 51),
    }


def test_sequences_are_padded_after_an_episode_or_the_write_head():
    batch = numbered(12, 18, handle_timeout_termination=False).sample_sequences(200, 3)
    runs = {row[0]: i for i, row in enumerate(numbers(batch.observations))}
    assert len(runs) == 12
    for first, valid, dones in [(101, 3, [0, 0, 0]), (103, 2, [0, 1, 0]), (204, 1, [1, 0, 0]), (301, 2, [0, 0, 0])]:
        i, mask = runs[first], [step < valid for step in range(3)]
        assert batch.mask[i].tolist() == batch.rewards[i, :, 0].tolist() == batch.actions[i, :, 0].tolist() == mask
        assert numbers(batch.observations[i]) == [(first + step) * mask[step] for step in range(3)]
        assert numbers(batch.next_observations[i]) == [(first + step + 1) * mask[step] for step in range(3)]
        assert batch.dones[i, :, 0].tolist() == dones


def test_sequences_of_dicts_stay_in_one_environment():
    batch = filled("dict", n_envs=3).sample_sequences(50, 4)
    assert batch.observations["image"].shape == (50, 4, 4, 16, 16)
    later = batch.mask[:, 1:]
    assert later.any() and th.equal(
        batch.observations["image"][:, 1:][later], batch.next_observations["image"][:, :-1][later]
    )


def test_each_frame_is_stored_once_and_the_disk_stops_growing(tmp_path):
    buffer = SequentialReplayBuffer(3200, images(4, 32, 32), ACTIONS, folder=tmp_path)
    frames, sizes = np.random.randint(256, size=(1, 9604, 32, 32), dtype=np.uint8), []  # noise doesn't compress
    for i in range(9600):
        buffer.add(frames[:, i : i + 4], frames[:, i + 1 : i + 5], np.zeros(1), np.zeros(1), np.zeros(1), [{}])
        if (i + 1) % 3200 == 0:
            sizes.append(sum(path.stat().st_size for path in tmp_path.iterdir()))
    assert sum(segment.size for segment in buffer.store.segments.values()) < 1.1 * 3200 * 32 * 32
    assert sizes[0] == sizes[1] == sizes[2] > 0


def test_only_its_own_files_are_touched(tmp_path):
    (tmp_path / "notes.frames").write_text("mine")
    first = filled(folder=tmp_path)
    second = filled(folder=tmp_path, steps=3)
    del second
    assert_same_samples(first, filled())
    del first
    gc.collect()
    assert [path.name for path in tmp_path.iterdir()] == ["notes.frames"]


def test_a_full_disk_is_named_and_loses_nothing(monkeypatch):
    class FullFile:
        def tell(self):
            return 0

        def write(self, _):
            raise OSError(errno.ENOSPC, "No space left on device")

    buffer = filled(size=32, steps=40)
    with monkeypatch.context() as patch:
        patch.setattr("tempfile.TemporaryFile", lambda **_: type("File", (FullFile,), {"close": lambda _: None})())
        with pytest.raises(OSError, match=r"can't grow.*No space left.*folder="):
            buffer.add(*next(experience("stack", 1, 1, np.random.default_rng(1))))
    assert_same_samples(buffer, filled(size=32, steps=40))


@pytest.mark.parametrize("algorithm", [DQN, QRDQN])
def test_the_models_n_steps_and_gamma_are_honoured(algorithm):
    ours = small(algorithm, n_steps=3, gamma=0.5, replay_buffer_class=SequentialReplayBuffer).learn(100)
    assert ours.replay_buffer.sample(50).discounts.min() == 0.125
    theirs = small(algorithm, n_steps=3, gamma=0.5).learn(100)
    assert np.array_equal(ours.policy.parameters_to_vector(), theirs.policy.parameters_to_vector())


def test_vec_normalize_trains_as_with_sb3s_buffer():
    def train(cls):
        return weights(small(env=VecNormalize(make_vec_env("CartPole-v1", 3)), replay_buffer_class=cls).learn(300))

    assert th.equal(train(SequentialReplayBuffer), train(None))


def test_real_atari_with_lost_lives_matches_sb3s_buffer():
    def collect(cls):
        model = small(
            env=make_atari(BREAKOUT, 2),
            policy="CnnPolicy",
            buffer_size=120,
            learning_starts=999,
            replay_buffer_class=cls,
        )
        return model.learn(300).replay_buffer

    ours, theirs = collect(SequentialReplayBuffer), collect(None)
    assert theirs.dones.any()
    assert_same_samples(ours, theirs)


def test_a_snapshot_moves_to_another_machine(tmp_path):
    model = small(replay_buffer_class=SequentialReplayBuffer)
    model.replay_buffer = filled(folder=tmp_path / "disk", n_steps=3)
    model.save_replay_buffer(tmp_path / "buffer")
    model = small(replay_buffer_class=SequentialReplayBuffer, n_steps=3, gamma=model.replay_buffer.gamma)
    gc.collect()
    (tmp_path / "disk").rmdir()
    model.load_replay_buffer(tmp_path / "buffer")
    with pytest.warns(UserWarning, match="isn't here"):  # with no model to say where it goes
        assert_same_samples(pickle.loads((tmp_path / "buffer.pkl").read_bytes()), model.replay_buffer)
    assert_same_samples(model.replay_buffer, filled(n_steps=3))


def test_a_snapshot_is_streamed_both_ways(tmp_path):
    buffer, path = SequentialReplayBuffer(1000, images(3, 64, 64), ACTIONS), tmp_path / "buffer.pkl"
    for _ in range(1000):
        buffer.add(
            *np.random.randint(256, size=(2, 1, 3, 64, 64), dtype=np.uint8), np.zeros(1), np.zeros(1), np.zeros(1), [{}]
        )
    tracemalloc.start()
    with open(path, "wb") as file:
        pickle.dump(buffer, file, pickle.HIGHEST_PROTOCOL)
    with open(path, "rb") as file:
        assert pickle.load(file).full
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 5


def test_a_copy_is_independent():
    original = filled()
    twin = copy.deepcopy(original)
    original.reset()
    twin.device = th.device("cpu")
    assert_same_samples(twin, filled())


def test_a_newer_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(buffer_module, "FORMAT", 99)
        saved = pickle.dumps(filled())
    with pytest.raises(ValueError, match=r"format 99.*upgrade"):
        pickle.loads(saved)


def test_priorities_1_and_9():
    buffer = numbered(10, 2)
    buffer.set_priorities(np.array([0, 1]), np.array([1.0, 9.0]))
    buffer = pickle.loads(pickle.dumps(buffer))
    batch, importance, indices = buffer.sample_prioritized(4000, beta=0.5)
    assert numbers(batch.observations) == indices.tolist()
    assert indices.mean() == pytest.approx(0.9, abs=0.015)
    assert importance.tolist() == pytest.approx(np.where(indices, 1 / 3, 1))


def test_new_transitions_get_the_largest_priority_in_any_block():
    buffer = filled("vector", size=100, steps=30, n_envs=2)
    buffer.set_priorities(np.arange(60), np.array([1e-9] * 59 + [5]))
    buffer.add(*next(experience("vector", 2, 1, np.random.default_rng(1))))
    drawn, counts = np.unique(buffer.sample_prioritized(3000, 1.0)[2], return_counts=True)
    assert drawn.tolist() == [59, 60, 61] and counts.min() > 900


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: filled(steps=0).sample(1), "is empty"),
        (lambda: filled().sample_sequences(1, 0), "length"),
        (lambda: filled(n_steps=0), "n_steps"),
        (lambda: filled().set_priorities(np.array([0]), np.array([np.nan])), "finite"),
        (
            lambda: small(n_steps=3, replay_buffer_class=SequentialReplayBuffer, replay_buffer_kwargs=dict(n_steps=5)),
            "only one",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_loaded_buffer_samples_as_its_new_model_asks(tmp_path):
    def model(folder, **settings):
        buffer = dict(replay_buffer_class=SequentialReplayBuffer, replay_buffer_kwargs=dict(folder=tmp_path / folder))
        return small(env=Toy(images(4, 36, 36), length=99), **buffer, **settings)

    model("old").learn(12).save_replay_buffer(tmp_path / "buffer")
    new = model("new", n_steps=2, gamma=0.5)
    new.load_replay_buffer(tmp_path / "buffer")
    assert new.replay_buffer.sample(50).discounts.min() == 0.25 and any((tmp_path / "new").iterdir())


def test_a_killed_processs_files_are_cleared_and_a_live_ones_are_not(tmp_path):
    abandoned, own = tmp_path / "sb3_dtqn-dead.frames", tmp_path / "mine.frames"
    abandoned.touch(), own.touch()
    first = numbered(12, 3, folder=tmp_path)
    live = set(tmp_path.iterdir())
    numbered(12, 3, folder=tmp_path)
    assert own in live and abandoned not in live and len(live) > 1 and live <= set(tmp_path.iterdir()) and first.size()
