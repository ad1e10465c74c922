"""Cuts a screen of palette indices into pieces of one colour. This module uses numba, so it is slow to import."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numba import njit

from sb3_dtqn import spaces
from sb3_dtqn.spaces import AREA, COLOUR, HEIGHT, LEFT, MAX_PIECES, N_COLUMNS, PICTURE, PICTURE_SIDE, TOP, WIDTH

REACH = 2  # pixels of one colour belong together if they are at most this far apart along each axis
# The console gives a sprite one colour on each line, so a multicoloured sprite is a stack of stripes. Two stacked
# pieces are merged if one is at most STRIPE_HEIGHT tall and both are NARROWEST to WIDEST pixels wide.
STRIPE_HEIGHT, NARROWEST, WIDEST = 4, 3, 16

_EACH_BYTE = np.uint64(0x0101010101010101)  # screens are read eight pixels at a time, since most areas are uniform
_ROW, _START, _END, _COLOUR = range(4)  # the columns of a run: a stretch of one colour within a row

_COLUMNS = {name: value for name, value in vars(spaces).items() if isinstance(value, int)}
_FINGERPRINT = hashlib.sha256(Path(__file__).read_bytes() + repr(_COLUMNS).encode()).hexdigest()[:12]


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # numba caches compiled code under the function's name, and notices changes only in that function's own file. The
    # fingerprint in the name invalidates the cache when this file or the constants in `spaces` change too.
    function.__qualname__ += f"_{_FINGERPRINT}"
    try:
        return njit(cache=True)(function)
    except RuntimeError:  # nowhere to write the cache, as in some containers, so each process compiles it
        return njit(function)


@compiled
def overlay(frames: np.ndarray) -> tuple[np.ndarray, int]:
    """Merges a step's frames (frames, height, width), oldest first. Returns the screen and its commonest colour.

    Games draw sprites on alternate frames. So where the last two frames differ, the colour that is rarer in the last
    frame wins. Earlier frames add only colours that the later ones lack, since they would smear whatever moves.
    """
    screen = frames[-1].copy()
    pixels, counts = screen.reshape(-1), np.zeros(256, np.int64)
    words = pixels.view(np.uint64)
    for word in range(len(words)):
        if words[word] == pixels[8 * word] * _EACH_BYTE:
            counts[pixels[8 * word]] += 8
        else:
            for i in range(8 * word, 8 * word + 8):
                counts[pixels[i]] += 1
    seen = counts > 0
    for age in range(1, len(frames)):
        older, missing = frames[-1 - age].reshape(-1), ~seen
        older_words = older.view(np.uint64)
        for word in range(len(words)):
            if older_words[word] != words[word]:
                for i in range(8 * word, 8 * word + 8):
                    if missing[older[i]] or (age == 1 and counts[older[i]] < counts[pixels[i]]):
                        pixels[i], seen[older[i]] = older[i], True
    return screen, int(counts.argmax())


@compiled
def _find_runs(screen: np.ndarray, background: int) -> np.ndarray:
    runs, n, width = np.empty((screen.size, 4), np.int16), 0, screen.shape[1]
    words = screen.reshape(-1).view(np.uint64).reshape(len(screen), -1)
    for y in range(len(screen)):
        colour, start = np.uint8(background), 0
        for word in range(width // 8):
            if words[y, word] != colour * _EACH_BYTE:
                for x in range(8 * word, 8 * word + 8):
                    if screen[y, x] != colour:
                        runs[n, _ROW], runs[n, _START], runs[n, _END], runs[n, _COLOUR] = y, start, x, colour
                        n += colour != background and x > 0
                        colour, start = screen[y, x], x
        runs[n, _ROW], runs[n, _START], runs[n, _END], runs[n, _COLOUR] = y, start, width, colour
        n += colour != background
    return runs[:n]


@njit(inline="always")
def _root(parents: np.ndarray, i: int) -> int:
    while parents[i] != i:
        parents[i] = parents[parents[i]]
        i = parents[i]
    return i


@njit(inline="always")
def _join(parents: np.ndarray, i: int, j: int) -> None:
    i, j = _root(parents, i), _root(parents, j)
    parents[max(i, j)] = min(i, j)


@compiled
def _number(parents: np.ndarray) -> tuple[np.ndarray, int]:
    """Labels a union-find forest. Returns each element's group, numbered by first appearance, and the group count."""
    groups, n = np.empty(len(parents), np.int32), 0
    for i in range(len(parents)):
        groups[i] = n if parents[i] == i else groups[parents[i]]
        n += parents[i] == i
    return groups, n


@compiled
def _join_runs(runs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Joins nearby runs of one colour in a union-find forest.

    Returns the forest, and the pairs of runs of different colours where one lies directly below the other.
    """
    parents, stacked, n = np.arange(len(runs)), np.empty((2 * len(runs), 2), np.int32), 0
    for gap in range(REACH + 1):
        # The first run that may be within reach, `gap` rows up. Runs are in reading order, so this only advances.
        first = 0
        for i in range(len(runs)):
            row, start, end = runs[i, _ROW] - gap, runs[i, _START], runs[i, _END]
            while runs[first, _ROW] < row or (runs[first, _ROW] == row and runs[first, _END] + REACH <= start):
                first += 1
            j = first
            while j < i and runs[j, _ROW] == row and runs[j, _START] < end + REACH:
                if runs[j, _COLOUR] == runs[i, _COLOUR]:
                    _join(parents, i, j)
                elif gap == 1 and runs[j, _START] < end and start < runs[j, _END]:
                    stacked[n, 0], stacked[n, 1] = i, j
                    n += 1
                j += 1
    return parents, stacked[:n]


@compiled
def _measure(runs: np.ndarray, groups: np.ndarray, n: int) -> np.ndarray:
    """Each piece's colour, bounding box and area: the columns up to ``AREA``. The colour is that of its first run."""
    pieces = np.zeros((n, AREA + 1), np.int32)
    for i in range(len(runs)):
        piece, start, end = groups[i], runs[i, _START], runs[i, _END]
        if not pieces[piece, AREA]:
            pieces[piece, COLOUR], pieces[piece, LEFT], pieces[piece, TOP] = runs[i, _COLOUR] // 2, start, runs[i, _ROW]
        right = max(pieces[piece, LEFT] + pieces[piece, WIDTH], end)
        pieces[piece, LEFT] = min(pieces[piece, LEFT], start)
        pieces[piece, WIDTH] = right - pieces[piece, LEFT]
        pieces[piece, HEIGHT] = runs[i, _ROW] + 1 - pieces[piece, TOP]
        pieces[piece, AREA] += end - start
    return pieces


@compiled
def _places_of_largest(areas: np.ndarray) -> np.ndarray:
    """Keeps the ``MAX_PIECES`` largest pieces. Returns each piece's row among them, or -1 if it is dropped."""
    smallest = 1
    while (areas >= smallest + 1).sum() >= MAX_PIECES:
        smallest += 1
    spare, places, n = MAX_PIECES - (areas > smallest).sum(), np.full(len(areas), -1), 0
    for i in range(len(areas)):
        if areas[i] > smallest or (areas[i] == smallest and spare > 0):
            places[i], n, spare = n, n + 1, spare - (areas[i] == smallest)
    return places


@compiled
def find_pieces(screen: np.ndarray, background: int) -> np.ndarray:
    """A row of the sprite table for each piece, in reading order. Columns that depend on earlier steps stay zero."""
    runs = _find_runs(screen, background)
    parents, stacked = _join_runs(runs)
    groups, n = _number(parents)
    plain = _measure(runs, groups, n)
    for pair in range(len(stacked)):
        one, other = groups[stacked[pair, 0]], groups[stacked[pair, 1]]
        widths = plain[one, WIDTH], plain[other, WIDTH]
        is_stripe = min(plain[one, HEIGHT], plain[other, HEIGHT]) <= STRIPE_HEIGHT
        if is_stripe and min(widths) >= NARROWEST and max(widths) <= WIDEST:
            _join(parents, stacked[pair, 0], stacked[pair, 1])
    groups, n = _number(parents)
    boxes = _measure(runs, groups, n)

    places, pieces = _places_of_largest(boxes[:, AREA]), np.zeros((min(n, MAX_PIECES), N_COLUMNS), np.int32)
    for i in range(n):
        if places[i] >= 0:
            for column in range(AREA + 1):
                pieces[places[i], column] = boxes[i, column]
    _draw_pictures(pieces, runs, places[groups])
    return pieces


@compiled
def _draw_pictures(pieces: np.ndarray, runs: np.ndarray, owners: np.ndarray) -> None:
    """Fills each piece's ``PICTURE`` columns with the percentage that it covers of each cell in a grid over its box.

    A pixel counts as ``PICTURE_SIDE`` units along each axis, so that a cell's sides are whole numbers of units.
    """
    for i in range(len(runs)):
        piece = owners[i]
        if piece < 0:
            continue
        width, height = pieces[piece, WIDTH], pieces[piece, HEIGHT]
        top = (runs[i, _ROW] - pieces[piece, TOP]) * PICTURE_SIDE
        start = (runs[i, _START] - pieces[piece, LEFT]) * PICTURE_SIDE
        end = (runs[i, _END] - pieces[piece, LEFT]) * PICTURE_SIDE
        for row in range(PICTURE_SIDE):
            down = min(top + PICTURE_SIDE, (row + 1) * height) - max(top, row * height)
            if down > 0:
                for column in range(PICTURE_SIDE):
                    across = max(min(end, (column + 1) * width) - max(start, column * width), 0)
                    pieces[piece, PICTURE + row * PICTURE_SIDE + column] += down * across
    for i in range(len(pieces)):
        for column in range(PICTURE, N_COLUMNS):
            pieces[i, column] = 100 * pieces[i, column] // (pieces[i, WIDTH] * pieces[i, HEIGHT])
