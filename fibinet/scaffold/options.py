"""The options of `fibinet init` that describe the logs, parsed and validated."""

from dataclasses import dataclass, field

from pydantic import ValidationError

from fibinet.config.schema import EventsConfig, TimeConfig
from fibinet.errors import FibinetError
from fibinet.scaffold.yaml_syntax import YamlValue


@dataclass(frozen=True)
class EventOptions:
    """Where the clicks are, if they are events of their own.

    Attributes:
        click_files: A glob for the files of clicks.
        type_column: The column with each row's event type, if both kinds share their files.
        impression: The value of `type_column` that marks an impression.
        click: The value that marks a click.
        keys: The clicks' name for each join key, by the impressions' name. Inferred if empty.
        window: The attribution window. Inferred if None.
    """

    click_files: str | None
    type_column: str | None
    impression: str | None
    click: str | None
    keys: dict[str, str]
    window: str | None

    def format_section(self, time_columns: dict[str, str]) -> dict[str, YamlValue]:
        """Return the schema's `events`. `time_columns` maps the time's name to the clicks'."""
        columns = self.keys | time_columns
        section: dict[str, YamlValue | None] = {
            "click_files": self.click_files,
            "type_column": self.type_column,
            "impression": self.impression,
            "click": self.click,
            "keys": list(self.keys),
            "window": self.window,
            "columns": {name: other for name, other in columns.items() if name != other},
        }
        return {key: value for key, value in section.items() if value}


@dataclass(frozen=True)
class SchemaOptions:
    """What the user states about the logs. Whatever is None or empty is inferred.

    Attributes:
        label: The click column.
        time_column: The column with the impression's time.
        time_format: Its format.
        zone: The time zone in which a day starts.
        columns: The columns of files without a header.
        roles: The column of each role, such as "weight", by its key in the schema.
        events: Set if clicks are events of their own.
    """

    label: str | None = None
    time_column: str | None = None
    time_format: str | None = None
    zone: str | None = None
    columns: tuple[str, ...] = ()
    roles: dict[str, str] = field(default_factory=dict)
    events: EventOptions | None = None

    def __post_init__(self) -> None:
        try:
            TimeConfig("", self.time_format or "iso", self.zone or "UTC")
        except ValidationError as error:
            raise FibinetError(describe_validation_error(error)) from None
        if self.events and "impressions" in self.roles:
            raise FibinetError("Events label single impressions, so --impressions does not apply.")
        if {"weight", "impressions"} <= self.roles.keys():
            raise FibinetError("A row has either a --weight or a count of --impressions, not both.")
        options = dict[str, str]()
        stated_columns = {"label": self.label, "time": self.time_column} | self.roles
        for key, column in stated_columns.items():
            option = get_option_name(key)
            if column and options.setdefault(column.casefold(), option) != option:
                first_option = options[column.casefold()]
                raise FibinetError(
                    f'The column "{column}" cannot be both {first_option} and {option}.'
                )


def get_option_name(key: str) -> str:
    """Return the command-line option that sets the schema's `key`."""
    return "--" + key.replace("_", "-")


def describe_validation_error(error: ValidationError) -> str:
    """Return the first message of `error`, without pydantic's prefix."""
    return error.errors()[0]["msg"].removeprefix("Value error, ")


def parse_names(text: str | None, option: str) -> tuple[str, ...]:
    """Split the comma-separated value of `option` into distinct, non-empty names."""
    names = tuple(name.strip() for name in text.split(",")) if text else ()
    if "" in names or len({name.casefold() for name in names}) < len(names):
        raise FibinetError(f'{option} is "{text}", which has an empty or a repeated name.')
    return names


def parse_event_options(
    click_files: str | None,
    impression_event: str | None,
    click_event: str | None,
    join_keys: str | None,
    window: str | None,
) -> EventOptions | None:
    """Parse the options with these names. Return None if none of them is given."""
    if not (click_files or impression_event or click_event or join_keys or window):
        return None
    if bool(click_files) == bool(click_event) or (click_event and not impression_event):
        raise FibinetError(
            "Locate the clicks either with --click-files GLOB, or with both "
            "--impression-event COLUMN=VALUE and --click-event COLUMN=VALUE."
        )
    type_column, impression = _parse_assignment(impression_event, "--impression-event")
    click_column, click = _parse_assignment(click_event, "--click-event")
    if type_column and click_column and type_column.casefold() != click_column.casefold():
        raise FibinetError(
            f'--impression-event reads "{type_column}" and --click-event reads "{click_column}", '
            "but they must name the same column."
        )
    pairs = (name.partition("=") for name in parse_names(join_keys, "--join-keys"))
    keys = {key.strip(): click_key.strip() or key.strip() for key, _, click_key in pairs}
    try:
        EventsConfig(("key",), window or "2h", click_files, type_column, impression, click)
    except ValidationError as error:
        is_window = error.errors()[0]["loc"] in (("window",), (1,))
        option = "--attribution-window" if is_window else "--click-event"
        raise FibinetError(f"{option}: {describe_validation_error(error)}.") from None
    return EventOptions(click_files, type_column, impression, click, keys, window)


def _parse_assignment(text: str | None, option: str) -> tuple[str | None, str | None]:
    if not text:
        return None, None
    column, _, value = map(str.strip, text.partition("="))
    if not (column and value):
        raise FibinetError(f'{option} is "{text}", but must be COLUMN=VALUE, such as event=click.')
    return column, value
