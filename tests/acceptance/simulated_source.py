"""A directory of simulated logs. Each event also updates a `ReferenceModel`."""

import gzip
from datetime import datetime, time, timedelta

from acceptance.reference_model import SCHEDULE_OFFSET, Impression, ReferenceModel

START = datetime(2025, 3, 1)
ROWS_PER_DAY = 600
USERS = [f"u{index}" for index in range(30)]
ADS = [f"a{index}" for index in range(16)]


class SimulatedSource:
    def __init__(self, directory, rng):
        directory.mkdir()
        self.directory, self.rng = directory, rng
        self.reference = ReferenceModel(logged_until=START)
        self._impressions_by_file = {}
        """The complete contents of every log file that was ever delivered."""

    def deliver_new_file(self):
        """Deliver the logs up to the next midnight, or up to the scheduled run after it."""
        start = self.reference.logged_until
        end = datetime.combine(start.date() + timedelta(days=1), time())
        end += self.rng.choice([timedelta(), SCHEDULE_OFFSET])
        row_count = round(ROWS_PER_DAY * (end - start) / timedelta(days=1))
        self._deliver_new_impressions(start, end, row_count)
        self.reference.logged_until = end

    def deliver_late_file(self):
        day_count = (self.reference.logged_until - START).days
        start = START + timedelta(days=self.rng.randrange(day_count))
        self._deliver_new_impressions(start, start + timedelta(days=1), row_count=20)

    def correct_file(self):
        """Deliver a file again under its name, with five labels inverted."""
        name = self.rng.choice(list(self._impressions_by_file))
        for impression in set(self.rng.sample(self._impressions_by_file[name], 5)):
            self.reference.labels[impression] ^= 1
        self._write_file(name)

    def repeat_file(self):
        """Deliver a file, or its second half, again under a new name."""
        impressions = self.rng.choice(list(self._impressions_by_file.values()))
        start_index = self.rng.choice([0, len(impressions) // 2]) if len(impressions) > 40 else 0
        self._add_file(impressions[start_index:])

    def truncate_file(self):
        """Replace a delivered file by an interrupted copy of itself."""
        path = self.rng.choice(self.list_log_files())
        content = path.read_bytes()
        path.write_bytes(content[: self.rng.randint(0, len(content))])

    def remove_file(self):
        self.rng.choice(self.list_log_files()).unlink()

    def deliver_table_snapshot(self):
        """Replace the undated side table. Two ads are absent from it, and categories change."""
        live_ads = sorted(self.rng.sample(ADS, len(ADS) - 2))
        categories = {ad: f"c{self.rng.randrange(3)}" for ad in live_ads}
        lines = [f"{ad},{category}\n" for ad, category in categories.items()]
        (self.directory / "ads.csv").write_text("ad,category\n" + "".join(lines))
        self.reference.category_snapshots.append((self.reference.logged_until.date(), categories))

    def list_log_files(self):
        return sorted(self.directory.glob("clicks_*"))

    def _deliver_new_impressions(self, start, end, row_count):
        interval = (end - start) / row_count
        impressions = []
        for index in range(row_count):
            timestamp = (start + (index + self.rng.random()) * interval).replace(microsecond=0)
            values = [USERS, ADS, ["news", "mail"], ["phone", "desktop"]]
            impression = Impression(timestamp, *map(self.rng.choice, values))
            click_rate = 0.5 if ADS.index(impression.ad) % 2 else 0.1
            self.reference.labels[impression] = int(self.rng.random() < click_rate)
            # Real logs hold some identical rows, and each of them is an impression.
            impressions += [impression] * (2 if self.rng.random() < 0.01 else 1)
        self.reference.row_counts.update(impressions)
        self._add_file(impressions)

    def _add_file(self, impressions):
        name = f"clicks_{len(self._impressions_by_file)}{self.rng.choice(['.csv', '.csv.gz'])}"
        self._impressions_by_file[name] = impressions
        self._write_file(name)

    def _write_file(self, name):
        rows = [(*Impression._fields, "click")]
        rows += [(*row, self.reference.labels[row]) for row in self._impressions_by_file[name]]
        content = "".join(",".join(map(str, row)) + "\n" for row in rows).encode()
        if name.endswith(".gz"):
            content = gzip.compress(content, mtime=0)
        (self.directory / name).write_bytes(content)
