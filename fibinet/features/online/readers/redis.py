"""Reads a packed table from Feast's Redis store, on a single node."""

import json
from typing import Any, cast

import redis
from feast import RepoConfig
from feast.infra.online_stores.helpers import _mmh3
from feast.infra.online_stores.redis import RedisOnlineStore
from redis.backoff import NoBackoff
from redis.exceptions import NoPermissionError
from redis.retry import Retry

from fibinet.features.online.layout import FEATURE_NAME
from fibinet.features.online.readers.base import (
    TIMEOUT_SECONDS,
    get_key_prefix,
    join_stored_values,
    serialize_keys,
)

_READ_SCRIPT = """
local values = {}
for i, key in ipairs(cjson.decode(ARGV[4])) do
    local value = redis.call('HGET', ARGV[1] .. struct.pack('<I4', #key) .. key .. ARGV[2], ARGV[3])
    values[i] = value and string.sub(value, string.find(value, '[\\1-\\127]', 2) + 1) or 'null'
end
return '[' .. table.concat(values, ',') .. ']'
"""
"""Does the work of `serialize_keys` and `join_stored_values` on the server."""


class RedisReader:
    """A `Reader` that runs a Lua script, or a pipeline if the user may not run scripts."""

    def __init__(self, config: RepoConfig, table_name: str) -> None:
        connection_string = config.online_store.connection_string
        nodes, options = RedisOnlineStore._parse_connection_string(connection_string)
        timeouts = dict.fromkeys(["socket_timeout", "socket_connect_timeout"], TIMEOUT_SECONDS)
        # One retry replaces a connection that a restart of the server has closed.
        retry = Retry(NoBackoff(), 1, (redis.ConnectionError,))
        self._client = redis.Redis(**timeouts | nodes[0] | options, retry=retry)
        self._script = self._client.register_script(_READ_SCRIPT)
        self._can_run_scripts = True
        self._key_prefix, self._key_suffix = get_key_prefix(table_name), config.project.encode()
        self._hash_field: Any = _mmh3(f"{table_name}:{FEATURE_NAME}")

    def read_values(self, keys: list[str]) -> bytes:
        if self._can_run_scripts:
            arguments = [self._key_prefix, self._key_suffix, self._hash_field, json.dumps(keys)]
            try:
                return cast(bytes, self._script(args=arguments))
            except NoPermissionError:
                self._can_run_scripts = False
        with self._client.pipeline(transaction=False) as pipeline:
            for key in serialize_keys(self._key_prefix, keys):
                pipeline.hget(key + self._key_suffix, self._hash_field)
            return join_stored_values(pipeline.execute())
