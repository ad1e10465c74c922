"""Tracks pieces from step to step, and chooses which of them the agent sees. The code is compiled by numba."""

import numpy as np

from sb3_dtqn.envs.pieces import compiled, find_pieces, overlay
from sb3_dtqn.spaces import (
    AGE,
    AREA,
    CHANGE,
    COLOUR,
    DRIFT_X,
    DRIFT_Y,
    DX,
    DY,
    HEIGHT,
    LEFT,
    LONGEST,
    MAX_PIECES,
    N_COLUMNS,
    PICTURE,
    RANK,
    STILL,
    TOP,
    WIDTH,
)

FARTHEST = 28  # a piece that has moved and changed size by more pixels than this in total counts as new
RECOLOURING = 14  # a change of colour counts as this many pixels
PATIENCE = 2  # steps that a track survives while its piece is hidden by flicker or merged with one of its colour
HIDDEN = N_COLUMNS  # a track has one more column than a sprite: the steps since it was last seen


def no_tracks() -> np.ndarray:
    return np.zeros((0, N_COLUMNS + 1), np.int32)


@compiled
def _looks(rows: np.ndarray) -> np.ndarray:
    """Packs each row's colour, width and height into one integer."""
    return (rows[:, COLOUR].astype(np.int64) * 256 + rows[:, WIDTH]) * 256 + rows[:, HEIGHT]


@compiled
def _match(pieces: np.ndarray, tracks: np.ndarray) -> np.ndarray:
    """Each piece's track, or -1. An unmoved piece keeps its track, and the others take the nearest remaining one."""
    matches, free = np.full(len(pieces), -1), np.ones(len(tracks), np.bool_)
    boxes = (_looks(pieces) * 256 + pieces[:, LEFT]) * 256 + pieces[:, TOP]
    old_boxes = (_looks(tracks) * 256 + tracks[:, LEFT]) * 256 + tracks[:, TOP]
    for i in range(len(pieces)):
        for j in range(len(tracks)):
            if boxes[i] == old_boxes[j]:
                matches[i], free[j] = j, False
                break
    candidates = np.flatnonzero(free)
    for i in range(len(pieces)):
        if matches[i] >= 0:
            continue
        least = 2 * FARTHEST + 1  # in half pixels
        for k in range(len(candidates)):
            j = candidates[k]
            wider, taller = pieces[i, WIDTH] - tracks[j, WIDTH], pieces[i, HEIGHT] - tracks[j, HEIGHT]
            across, down = pieces[i, LEFT] - tracks[j, LEFT], pieces[i, TOP] - tracks[j, TOP]
            cost = abs(2 * across + wider) + abs(2 * down + taller) + 2 * (abs(wider) + abs(taller))
            cost += 2 * RECOLOURING * (pieces[i, COLOUR] != tracks[j, COLOUR])
            if cost < least:
                matches[i], least = j, cost
    return matches


@compiled
def _follow(pieces: np.ndarray, tracks: np.ndarray) -> np.ndarray:
    """The new tracks: first these pieces with their motion, and then the old tracks whose pieces are hidden."""
    matches, n = _match(pieces, tracks), len(pieces)
    new, lost = np.zeros((n + len(tracks), N_COLUMNS + 1), np.int32), tracks[:, HIDDEN] < PATIENCE
    for i in range(n):
        for column in range(N_COLUMNS):
            new[i, column] = pieces[i, column]
        j = matches[i]
        if j < 0:
            continue
        lost[j], steps = False, tracks[j, HIDDEN] + 1
        for edge, size, speed, drift in ((LEFT, WIDTH, DX, DRIFT_X), (TOP, HEIGHT, DY, DRIFT_Y)):
            moved = (new[i, edge] - tracks[j, edge] + (new[i, size] - tracks[j, size]) / 2) / steps
            new[i, speed] = int(moved)
            new[i, drift] = int(0.75 * tracks[j, drift] + 4 * moved)  # converges to the pixels moved in 16 steps
        change = 0
        for column in range(PICTURE, N_COLUMNS):
            change += abs(new[i, column] - tracks[j, column])
        new[i, CHANGE], new[i, AGE] = change // (N_COLUMNS - PICTURE), min(tracks[j, AGE] + steps, LONGEST)
        if not change and new[i, LEFT] == tracks[j, LEFT] and new[i, TOP] == tracks[j, TOP]:
            new[i, STILL] = min(tracks[j, STILL] + steps, LONGEST) * (new[i, AREA] == tracks[j, AREA])
    for j in np.flatnonzero(lost)[: MAX_PIECES - n]:
        for column in range(N_COLUMNS + 1):
            new[n, column] = tracks[j, column] + (column == HIDDEN)
        n += 1
    return new[:n]


@compiled
def _dullness(sprites: np.ndarray) -> np.ndarray:
    """A score that ranks scenery and crowds last. It grows with a sprite's look-alikes and with its time at rest."""
    looks, dullness = _looks(sprites), np.zeros(len(sprites))
    for i in range(len(sprites)):
        alike = 0
        for j in range(len(sprites)):
            alike += looks[j] == looks[i]
        dullness[i] = alike * (1 + np.log2(1 + sprites[i, STILL]))
    return dullness


@compiled
def _ranks(keys: np.ndarray) -> np.ndarray:
    """Each key's rank in a stable sort. For a few hundred keys, counting is as fast as sorting and compiles faster."""
    places = np.zeros(len(keys), np.int64)
    for i in range(len(keys)):
        place = 0
        for j in range(len(keys)):
            place += (keys[j] < keys[i]) | ((keys[j] == keys[i]) & (j < i))
        places[i] = place
    return places


@compiled
def find_sprites(frames: np.ndarray, tracks: np.ndarray, sprites: np.ndarray) -> np.ndarray:
    """Fills ``sprites`` from a step's frames, in the order of rank, and returns the tracks to pass at the next step."""
    screen, background = overlay(frames)
    pieces = find_pieces(screen, background)
    tracks = _follow(pieces, tracks)
    for i, rank in enumerate(_ranks(_dullness(tracks[: len(pieces)]))):
        if rank < len(sprites):
            for column in range(N_COLUMNS):
                sprites[rank, column] = min(tracks[i, column], 2**15 - 1)
            sprites[rank, RANK] = rank
    return tracks
