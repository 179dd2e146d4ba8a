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
FIRST_DAY = np.datetime64("2016-01-01")
DAYS = 410
BOOKERS = {"Aldoria": 0.459, "Brevia": 0.245, "Corvane": 0.202, "Dunmark": 0.069, "Estmere": 0.025}
DEVICES = {"desktop": 0.646, "mobile": 0.284, "tablet": 0.070}
LENGTHS = np.array(
    [0, 0.0003, 0.0007, 0.003, 0.45, 0.23, 0.13, 0.074, 0.046, 0.026, 0.016, *0.0072 * 0.7 ** np.arange(38)]
)

# These are set so that the contest's size gives its long tail and its baselines' scores.
TIERS = ((1 / 1100, 2), (1 / 100, 6), (1 / 15, 12), (1, 16))
"""A stop is followed by the nearest few of each top share of the cities: gateways, cities, towns and all."""
CITIES = 47_000
DECAY = 1.3
"""The exponent of the power law of the cities' popularity."""
STRAY_SHARE = 0.02
"""The share of steps that jump to a neighbour's neighbour at random."""

# The weights of a candidate city's utility.
POPULARITY = 0.01
LAST_STOP_POPULARITY = 0.2
NEARNESS = 1.5
HEADING = 1.8


class Habits(NamedTuple):
    """How strongly travellers return to their start, follow the season and follow their country's taste."""

    return_share: float = 0.14
    season: float = 0.6
    taste: float = 0.4


class SyntheticTrips(NamedTuple):
    """The contest's three tables: whole trips, trips with a hidden last stop, and those stops."""

    train: pd.DataFrame
    test: pd.DataFrame
    truth: pd.DataFrame


class _World(NamedTuple):
    """The cities, with one entry of each array for each."""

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
    """The built-in data. It is small, so its habits are strong enough for a network to learn from few trips."""
    return make_trips(4500, cities=300, test_share=1 / 9, habits=Habits(return_share=0.35, season=3, taste=2))


def write_synthetic(folder: str | Path, trips: int = CONTEST_TRIPS, seed: int = 0) -> None:
    """Writes the contest's three CSV files, and a marker that says that they are synthetic."""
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
    """Generates `trips` trips. By default the number of cities grows with them, up to the contest's at its size."""
    random = np.random.default_rng(seed)
    n_cities = cities or max(60, round(CITIES * (trips / CONTEST_TRIPS) ** 0.9))
    world = _make_world(n_cities, random)
    lengths = random.choice(len(LENGTHS), trips, p=LENGTHS / LENGTHS.sum())
    users = np.sort(random.integers(0, round(trips * 4.5), trips))
    bookers = random.choice(len(BOOKERS), users[-1] + 1, p=list(BOOKERS.values()))[users]
    summer = 1 + 0.7 * np.cos(2 * np.pi * (np.arange(DAYS) - 215) / 366)
    first_days = random.choice(DAYS, trips, p=summer / summer.sum())
    stops = _walk(world, lengths, 2 * np.pi * first_days / 366, bookers, habits, random)

    owners = np.repeat(np.arange(trips), lengths)
    checkin, checkout = _stay_days(world.weight[stops], first_days, lengths, random)
    dates = np.datetime_as_string(FIRST_DAY + np.arange(checkout.max() + 1))
    city_ids = random.permutation(n_cities) + 1
    devices = random.choice(len(DEVICES), trips, p=list(DEVICES.values()))
    affiliate_weights = np.arange(1, max(10, trips // 70)) ** -1.27
    affiliates = random.choice(len(affiliate_weights), trips, p=affiliate_weights / affiliate_weights.sum())
    countries = [f"Country {n + 1}" for n in range(world.country.max() + 1)]
    frame = pd.DataFrame(
        {
            "user_id": users[owners] + 1,
            "checkin": pd.Categorical.from_codes(checkin, dates),
            "checkout": pd.Categorical.from_codes(checkout, dates),
            "city_id": city_ids[stops],
            "device_class": pd.Categorical.from_codes(devices[owners], list(DEVICES)),
            "affiliate_id": affiliates[owners] + 1,
            "booker_country": pd.Categorical.from_codes(bookers[owners], list(BOOKERS)),
            "hotel_country": pd.Categorical.from_codes(world.country[stops], countries),
            "utrip_id": _trip_ids(users).array.take(owners),
        }
    )
    is_test_trip = (random.random(trips) < test_share) & (lengths >= 4)
    return _contest_tables(frame, owners, is_test_trip)


def _stay_days(
    popularity: np.ndarray, first_days: np.ndarray, lengths: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Each stop's check-in and check-out day. Stays in popular cities are longer, and a few are followed by a gap."""
    is_popular = popularity > np.quantile(popularity, 0.7)
    nights = np.minimum(random.geometric(np.where(is_popular, 0.46, 0.66)), 30)
    has_gap = random.random(len(nights)) < 0.009
    gaps = has_gap * random.integers(1, 4, len(nights))
    elapsed = offsets_of(nights + gaps)[:-1]  # over all trips, one after another
    first_stops = offsets_of(lengths)[:-1]
    checkin = elapsed + np.repeat(first_days - elapsed[first_stops], lengths)
    return checkin, checkin + nights


def _trip_ids(users: np.ndarray) -> pd.Series:
    """Ids such as `17_2`, for user 17's second trip. `users` is sorted."""
    _, trips_each = np.unique(users, return_counts=True)
    numbers = spans(np.ones_like(trips_each), trips_each)
    return pd.Series(users + 1).astype(str) + "_" + pd.Series(numbers).astype(str)


def _contest_tables(frame: pd.DataFrame, owners: np.ndarray, is_test_trip: np.ndarray) -> SyntheticTrips:
    """Splits the stops into train and test, and moves each test trip's last city to the truth."""
    in_test = is_test_trip[owners]
    is_last_stop = np.append(np.diff(owners) > 0, True)
    hidden = in_test & is_last_stop
    test = frame.assign(city_id=frame["city_id"].mask(hidden, 0), hotel_country=frame["hotel_country"].mask(hidden))
    known = ["user_id", "checkin", "checkout", "device_class", "affiliate_id", "booker_country", "utrip_id"]
    answers = ["city_id", "hotel_country"]
    return SyntheticTrips(
        train=frame[~in_test].reset_index(drop=True),
        test=test.loc[in_test, known + answers].reset_index(drop=True),
        truth=frame.loc[hidden, ["utrip_id", *answers]].reset_index(drop=True),
    )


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
    choices = []
    for share, n_nearest in TIERS:
        tier_size = max(round(size * share), 4 * n_nearest)  # cities are in order of popularity
        _, nearest = KDTree(points[:tier_size]).query(points, n_nearest)
        choices.append(nearest)
    peak = random.uniform(0, 2 * np.pi, size)
    appeal = random.normal(size=(size, len(BOOKERS)))
    return _World(place, country, weight, peak, appeal, np.hstack(choices))


def _walk(
    world: _World,
    lengths: np.ndarray,
    seasons: np.ndarray,
    bookers: np.ndarray,
    habits: Habits,
    random: np.random.Generator,
) -> np.ndarray:
    """Every trip's cities, one trip after another. All trips take their nth step together."""
    starts = offsets_of(lengths)[:-1]
    size = len(world.place)
    stops = np.empty(lengths.sum(), np.int64)
    stops[starts] = random.choice(size, len(starts), p=world.weight / world.weight.sum())
    headings = np.exp(2j * np.pi * random.random(len(starts)))
    returning = random.random(len(starts)) < habits.return_share
    log_ranks = np.log(np.concatenate([np.arange(n_nearest) for _, n_nearest in TIERS]) + 2.0)
    for step in range(1, lengths.max()):
        going = np.flatnonzero(lengths > step)
        here = stops[starts[going] + step - 1]
        options = world.choices[here]
        last = lengths[going] == step + 1
        way = world.place[options] - world.place[here, None]
        utility = (
            np.where(last, LAST_STOP_POPULARITY, POPULARITY)[:, None] * np.log(world.weight[options])
            - NEARNESS * log_ranks
            + HEADING * np.cos(np.angle(way * headings[going, None].conj()))
            + habits.season * np.cos(world.peak[options] - seasons[going, None])
            + habits.taste * world.appeal[options, bookers[going, None]]
            + random.gumbel(size=options.shape)
        )
        for back in range(1, min(step, 3) + 1):  # the last three stops are unlikely to come again
            utility -= 3 * (options == stops[starts[going] + step - back, None])
        chosen = options[np.arange(len(going)), utility.argmax(axis=1)]
        far_neighbour = world.choices[here, -1]
        _, n_nearest = TIERS[-1]
        strayed = world.choices[far_neighbour, -random.integers(1, n_nearest, len(going))]
        chosen = np.where(random.random(len(going)) < STRAY_SHARE, strayed, chosen)
        home = returning[going] & last & (step > 1)
        stops[starts[going] + step] = np.where(home, stops[starts[going]], chosen)
    return stops
