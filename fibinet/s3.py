"""Access to S3. Credentials and the endpoint come from the standard AWS configuration."""

import errno
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from http import HTTPStatus
from typing import Any

from fibinet.errors import FibinetError, TransientError

_CONNECT_TIMEOUT_SECONDS = 10
_CONFLICT_RETRY_DELAYS_SECONDS = (0.1, 0.4, 1.6)


def is_url(location: str) -> bool:
    """Return whether `location` is on S3."""
    return location.startswith("s3://")


def open_filesystem() -> Any:
    """Return an fsspec file system for S3 that caches neither credentials nor listings."""
    import fsspec

    config = {"connect_timeout": _CONNECT_TIMEOUT_SECONDS, "retries": {"mode": "standard"}}
    filesystem = fsspec.filesystem(
        "s3", skip_instance_cache=True, use_listings_cache=False, config_kwargs=config
    )
    filesystem.retries = 2  # Each attempt includes botocore's own retries.
    return filesystem


@contextmanager
def translate_errors(url: str) -> Iterator[None]:
    """Raise a failed request for `url` as a `FibinetError`, or a `TransientError` if retryable."""
    from botocore import exceptions

    try:
        yield
    except (exceptions.BotoCoreError, exceptions.ClientError, OSError) as error:
        cause = error.__cause__ or error  # s3fs wraps botocore's errors in OSErrors.
        if isinstance(cause, exceptions.ClientError):
            is_transient = _get_status_code(cause) >= HTTPStatus.INTERNAL_SERVER_ERROR
        else:
            network_errors = (exceptions.ConnectionError, exceptions.HTTPClientError, TimeoutError)
            is_transient = isinstance(error, network_errors) or (
                isinstance(error, OSError) and error.errno == errno.EBUSY
            )
        raise (TransientError if is_transient else FibinetError)(f"{url}: {error}") from error


class Bucket:
    """Small objects in one bucket, with the conditional write that the registry needs."""

    def __init__(self, name: str) -> None:
        import boto3
        from botocore.config import Config

        self.name = name
        with self._translate_errors(""):
            config = Config(retries={"mode": "standard"}, connect_timeout=_CONNECT_TIMEOUT_SECONDS)
            self.client = boto3.Session().client("s3", config=config)

    @classmethod
    def from_url(cls, url: str) -> tuple[Bucket, str]:
        """Return the bucket of `url`, and its key prefix."""
        name, _, prefix = url.removeprefix("s3://").partition("/")
        return cls(name), prefix.strip("/")

    def list(self, prefix: str) -> Iterator[tuple[str, str]]:
        """Yield each key that starts with `prefix`, with its ETag. Omit directory markers."""
        with self._translate_errors(prefix):
            paginator = self.client.get_paginator("list_objects_v2")
            for page in paginator.paginate(Bucket=self.name, Prefix=prefix):
                for item in page.get("Contents", []):
                    if not item["Key"].endswith(("/", "_$folder$")):
                        yield item["Key"], item["ETag"]

    def read(self, key: str) -> bytes:
        """Return the contents of the object `key`."""
        with self._translate_errors(key):
            return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def write(self, key: str, data: bytes) -> None:
        """Create or replace the object `key`."""
        with self._translate_errors(key):
            self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def create(self, key: str, data: bytes) -> bool:
        """Write the object `key` unless it exists. Of two concurrent writers, one gets False."""
        for delay_seconds in (0, *_CONFLICT_RETRY_DELAYS_SECONDS):
            time.sleep(delay_seconds)
            with self._translate_errors(key):
                try:
                    self.client.put_object(Bucket=self.name, Key=key, Body=data, IfNoneMatch="*")
                except self.client.exceptions.ClientError as error:
                    # A 409 means that another request was in progress, which may also have failed.
                    if _get_status_code(error) == HTTPStatus.CONFLICT:
                        continue
                    if _get_status_code(error) != HTTPStatus.PRECONDITION_FAILED:
                        raise
                    # A retry after a lost response finds the object of its own first attempt.
                    return self.read(key) == data
            return True
        raise TransientError(f"s3://{self.name}/{key}: concurrent writes keep conflicting (409).")

    def delete(self, key: str) -> None:
        """Delete the object `key`, if it exists."""
        with self._translate_errors(key):
            self.client.delete_object(Bucket=self.name, Key=key)

    def _translate_errors(self, key: str) -> AbstractContextManager[None]:
        return translate_errors(f"s3://{self.name}/{key}")


def _get_status_code(error: Any) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
