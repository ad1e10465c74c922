"""What an observation is, and which of its axes is which. No other module decides."""

from math import prod
from typing import NamedTuple

from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_dtqn.checks import check_limit

# The keys of a window. Each holds (context_length, ...), with padding first and the newest step last.
VECTOR, IMAGE, ACTION, REWARD, MASK = "vector", "image_", "previous_action", "previous_reward", "history_mask"

MAX_CHANNELS = 128  # that OpenCV handles in one image
MAX_TOKENS = 4_096  # patches of an image, or steps of a window
_SMALLEST_PICTURE = 16  # a smaller grid is better flattened than strided over


class FrameLayout(NamedTuple):
    """How an image, or a stack of them, is cut into planes. A plane is a grey frame, or one colour of a frame."""

    shape: tuple[int, int, int]  # planes, height, width
    channels_last: bool
    needs_scaling: bool  # its pixels reach 255, and SB3 won't scale them


def is_sb3_image(space: spaces.Space) -> bool:
    """Whether SB3 puts its channels first and scales it to 0..1: three axes of uint8, from 0 to 255."""
    return is_image_space(space)


def has_frames(space: spaces.Space) -> bool:
    """Whether it can be read as images, for a user who asks for that."""
    return isinstance(space, spaces.Box) and 2 <= len(space.shape) <= 4


def is_picture(space: spaces.Space) -> bool:
    """Whether to read it as images when nobody has said: it has their size, and the range of pixels."""
    return (
        isinstance(space, spaces.Box)
        and has_frames(space)
        and sorted(space.shape)[-2] >= _SMALLEST_PICTURE
        and space.high.max() in (1, 255)
    )


def frame_layout(space: spaces.Box) -> FrameLayout:
    image = space.shape[-3:]
    channels_last = len(image) == 3 and stack_axis(image) == 2
    height, width = image[:2] if channels_last else image[-2:]
    needs_scaling = not is_sb3_image(space) and bool(space.high.max() == 255)
    return FrameLayout((prod(space.shape) // (height * width), height, width), channels_last, needs_scaling)


def stack_axis(shape: tuple[int, ...]) -> int:
    """The axis of channels or stacked frames: as in SB3, the last if it is shorter than the first.

    Stored replay buffers are laid out by this rule, so it can't change.
    """
    return len(shape) - 1 if len(shape) in (2, 3) and shape[-1] < shape[0] else 0


def window_length(space: spaces.Space) -> int:
    """The context length of a ``HistoryWrapper``'s observation space, and 0 for any other space."""
    return space[MASK].shape[0] if isinstance(space, spaces.Dict) and MASK in space.spaces else 0  # type: ignore[index]


def check_tokens(name: str, tokens: int, heads: int = 1) -> None:
    """Attention weighs every pair of tokens. The memory named is one block's, for a batch of 32."""
    check_limit(name, tokens, MAX_TOKENS, 32 * 4 * int(heads) * int(tokens) ** 2)


def one_step(window: spaces.Space) -> spaces.Box:
    """The space of one row of a window's key."""
    assert isinstance(window, spaces.Box)
    return spaces.Box(window.low[-1:][0, ...], window.high[-1:][0, ...], window.shape[1:], window.dtype.type)
