"""The sprite finder again, pixel by pixel and with no thought of speed."""

from collections import Counter
from itertools import product

import numpy as np


def overlay(frames):
    counts, screen = Counter(frames[-1].flat), frames[-1].copy()
    for age, older in enumerate(frames[-2::-1], 1):
        seen = set(screen.flat) | set(counts)
        for place, colour in np.ndenumerate(older):
            if colour not in seen or (age == 1 and counts[colour] < counts[screen[place]]):
                screen[place] = colour
    return screen, min(counts, key=lambda colour: (-counts[colour], colour))


def groups(members, neighbours):
    left, found = dict.fromkeys(members), []
    while left:
        group = [next(iter(left))]
        del left[group[0]]
        for member in group:
            for other in neighbours(member):
                if other in left:
                    del left[other]
                    group.append(other)
        found.append(sorted(group))
    return found


def box(pixels):
    (top, left), (bottom, right) = np.min(pixels, axis=0), np.max(pixels, axis=0)
    return left, top, right - left + 1, bottom - top + 1


def pieces(frames):
    """For each piece in reading order: its colour, left, top, width, height and area, and then its picture."""
    screen, background = overlay(frames)
    colours = {place: colour for place, colour in np.ndenumerate(screen) if colour != background}

    def near(place):
        around = [(place[0] + down, place[1] + across) for down, across in product(range(-2, 3), repeat=2)]
        return [other for other in around if colours.get(other) == colours[place]]

    plain = groups(colours, near)
    owners, sizes = {place: i for i, piece in enumerate(plain) for place in piece}, [box(piece)[2:] for piece in plain]

    def stripes(i):
        touching = {owners.get((y + down, x), i) for y, x in plain[i] for down in (-1, 1)}
        narrow = [j for j in touching if 3 <= sizes[i][0] <= 16 and 3 <= sizes[j][0] <= 16]
        return [j for j in narrow if min(sizes[i][1], sizes[j][1]) <= 4]

    rows = []
    for pile in groups(range(len(plain)), stripes):
        pixels = [place for i in pile for place in plain[i]]
        left, top, width, height = box(pixels)
        mask = np.zeros((height, width), int)
        mask[tuple((np.array(pixels) - [top, left]).T)] = 1
        cells = mask.repeat(4, axis=0).repeat(4, axis=1).reshape(4, height, 4, width).sum(axis=(1, 3))
        rows.append([colours[pixels[0]] // 2, left, top, width, height, len(pixels), *(100 * cells // mask.size).flat])
    return rows
