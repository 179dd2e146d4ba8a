"""Synthetic trips in the layout of the Booking.com contest, with its published statistics.

Cities lie in regions, and regions in countries. A traveller keeps a heading, prefers near and popular cities that
are in season and suit their taste, and often ends where the trip began.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from datamodules.logs.log import SYNTHETIC_MARKER
from datamodules.utils.arrays import offsets_of, spans

CONTEST_TRIPS = 288_348
TEST_SHARE = 70_662 / CONTEST_TRIPS
FIRST_DAY, DAYS = np.datetime64("2016-01-01"), 410
BOOKERS = {"Aldoria": 0.459, "Brevia": 0.245, "Corvane": 0.202, "Dunmark": 0.069, "Estmere": 0.025}
DEVICES = {"desktop": 0.646, "mobile": 0.284, "tablet": 0.070}
LENGTHS = np.array(
    [0, 0.0003, 0.0007, 0.003, 0.45, 0.23, 0.13, 0.074, 0.046, 0.026, 0.016, *0.0072 * 0.7 ** np.arange(38)]
)

# These are set so that the contest's size gives its long tail and its baselines' scores.
TIERS = ((1 / 1100, 2), (1 / 100, 6), (1 / 15, 12), (1, 16))
"""A stop is followed by the nearest few of each top share of the cities: gateways, cities, towns and all."""
CITIES, DECAY = 47_000, 1.3
PULL, LAST_PULL, NEARNESS, HEADING, STRAY_SHARE = 0.01, 0.2, 1.5, 1.8, 0.02


class Habits(NamedTuple):
    """The strength of what the last stop alone does not tell."""

    return_share: float = 0.14
    season: float = 0.6
    taste: float = 0.4


class SyntheticTrips(NamedTuple):
    train: pd.DataFrame
    test: pd.DataFrame
    truth: pd.DataFrame


class _World(NamedTuple):
    place: np.ndarray
    """Complex, so that a difference is a direction."""
    country: np.ndarray
    weight: np.ndarray
    peak: np.ndarray
    """The time of year that suits a city best, as an angle."""
    appeal: np.ndarray
    """To the travellers of each booker country."""
    choices: np.ndarray
    """The cities that can follow each city."""


def demo_trips() -> SyntheticTrips:
    """So few trips need marked habits, if a network is to learn them."""
    return make_trips(4500, cities=300, test_share=1 / 9, habits=Habits(return_share=0.35, season=3, taste=2))


def write_synthetic(folder: str | Path, trips: int = CONTEST_TRIPS, seed: int = 0) -> None:
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / SYNTHETIC_MARKER).write_text(f"{trips} synthetic trips made by nextstop with seed {seed}.\n")
    for name, frame in zip(("train_set", "test_set", "ground_truth"), make_trips(trips, seed), strict=True):
        frame.to_csv(folder / f"{name}.csv", index=False)


def make_trips(
    trips: int,
    seed: int = 0,
    cities: int | None = None,
    test_share: float = TEST_SHARE,
    habits: Habits = Habits(),  # noqa: B008
) -> SyntheticTrips:
    random = np.random.default_rng(seed)
    world = _make_world(cities or max(60, round(CITIES * (trips / CONTEST_TRIPS) ** 0.9)), random)
    lengths = random.choice(len(LENGTHS), trips, p=LENGTHS / LENGTHS.sum())
    users = np.sort(random.integers(0, round(trips * 4.5), trips))
    bookers = random.choice(len(BOOKERS), users[-1] + 1, p=list(BOOKERS.values()))[users]
    summer = 1 + 0.7 * np.cos(2 * np.pi * (np.arange(DAYS) - 215) / 366)
    first_days = random.choice(DAYS, trips, p=summer / summer.sum())
    stops = _walk(world, lengths, 2 * np.pi * first_days / 366, bookers, habits, random)

    owners, offsets = np.repeat(np.arange(trips), lengths), offsets_of(lengths)
    nights = np.minimum(
        random.geometric(np.where(world.weight[stops] > np.quantile(world.weight[stops], 0.7), 0.46, 0.66)), 30
    )
    steps = nights + (random.random(len(stops)) < 0.009) * random.integers(1, 4, len(stops))
    elapsed = offsets_of(steps)[:-1]
    checkin = first_days[owners] + elapsed - elapsed[offsets[:-1]][owners]
    dates = np.datetime_as_string(FIRST_DAY + np.arange((checkin + nights).max() + 1))
    per_user = np.unique(users, return_counts=True)[1]
    ids = pd.Series(users + 1).astype(str) + "_" + pd.Series(spans(np.ones_like(per_user), per_user)).astype(str)
    affiliates = np.arange(1, max(10, trips // 70)) ** -1.27
    frame = pd.DataFrame(
        {
            "user_id": users[owners] + 1,
            "checkin": pd.Categorical.from_codes(checkin, dates),
            "checkout": pd.Categorical.from_codes(checkin + nights, dates),
            "city_id": (random.permutation(len(world.place)) + 1)[stops],
            "device_class": pd.Categorical.from_codes(
                random.choice(3, trips, p=list(DEVICES.values()))[owners], list(DEVICES)
            ),
            "affiliate_id": random.choice(len(affiliates), trips, p=affiliates / affiliates.sum())[owners] + 1,
            "booker_country": pd.Categorical.from_codes(bookers[owners], list(BOOKERS)),
            "hotel_country": pd.Categorical.from_codes(
                world.country[stops], [f"Country {n + 1}" for n in range(world.country.max() + 1)]
            ),
            "utrip_id": ids.array.take(owners),
        }
    )
    tested = ((random.random(trips) < test_share) & (lengths >= 4))[owners]
    hidden = tested & np.append(np.diff(owners) > 0, True)
    test = frame.assign(city_id=frame["city_id"].mask(hidden, 0), hotel_country=frame["hotel_country"].mask(hidden))
    order = ["user_id", "checkin", "checkout", "device_class", "affiliate_id", "booker_country", "utrip_id"]
    answers = ["city_id", "hotel_country"]
    parts = frame[~tested], test.loc[tested, order + answers], frame.loc[hidden, ["utrip_id", *answers]]
    return SyntheticTrips(*(part.reset_index(drop=True) for part in parts))


def _make_world(size: int, random: np.random.Generator) -> _World:
    from scipy.spatial import KDTree

    weight = (np.arange(size) + 1 + size / 4000) ** -DECAY
    countries = min(195, max(3, size // 50))
    shares = (np.arange(countries) + 3.0) ** -1.4
    country = random.choice(countries, size, p=shares / shares.sum())
    spread = np.sqrt(shares / shares.sum() * size)
    centres = (random.random(countries) + 1j * random.random(countries)) * 8 * np.sqrt(size)
    place = centres[country] + spread[country] * (random.normal(size=size) + 1j * random.normal(size=size))
    points = np.column_stack([place.real, place.imag])
    choices = [KDTree(points[: max(round(size * share), 4 * few)]).query(points, few)[1] for share, few in TIERS]
    peak = random.uniform(0, 2 * np.pi, size)
    return _World(place, country, weight, peak, random.normal(size=(size, len(BOOKERS))), np.hstack(choices))


def _walk(
    world: _World,
    lengths: np.ndarray,
    seasons: np.ndarray,
    bookers: np.ndarray,
    habits: Habits,
    random: np.random.Generator,
) -> np.ndarray:
    """Every trip's cities, one trip after another. All trips take their nth step together."""
    starts, size = offsets_of(lengths)[:-1], len(world.place)
    stops = np.empty(lengths.sum(), np.int64)
    stops[starts] = random.choice(size, len(starts), p=world.weight / world.weight.sum())
    headings = np.exp(2j * np.pi * random.random(len(starts)))
    returning = random.random(len(starts)) < habits.return_share
    ranks = np.log(np.concatenate([np.arange(few) for _, few in TIERS]) + 2.0)
    for step in range(1, lengths.max()):
        going = np.flatnonzero(lengths > step)
        here = stops[starts[going] + step - 1]
        options = world.choices[here]
        last = lengths[going] == step + 1
        way = world.place[options] - world.place[here, None]
        merit = (
            np.where(last, LAST_PULL, PULL)[:, None] * np.log(world.weight[options])
            - NEARNESS * ranks
            + HEADING * np.cos(np.angle(way * headings[going, None].conj()))
            + habits.season * np.cos(world.peak[options] - seasons[going, None])
            + habits.taste * world.appeal[options, bookers[going, None]]
            + random.gumbel(size=options.shape)
        )
        for back in range(1, min(step, 3) + 1):
            merit -= 3 * (options == stops[starts[going] + step - back, None])
        chosen = options[np.arange(len(going)), merit.argmax(axis=1)]
        strayed = world.choices[world.choices[here, -1], -random.integers(1, TIERS[-1][1], len(going))]
        chosen = np.where(random.random(len(going)) < STRAY_SHARE, strayed, chosen)
        home = returning[going] & last & (step > 1)
        stops[starts[going] + step] = np.where(home, stops[starts[going]], chosen)
    return stops
