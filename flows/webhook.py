"""Posts events to the URL in `FIBINET_WEBHOOK`."""

import html
import logging
import os
import re
import time
from typing import Literal

import httpx

from fibinet.console import escape_control_characters

logger = logging.getLogger(__name__)

type EventName = Literal["promoted", "failed", "quarantined", "stale_logs"]

WEBHOOK_VARIABLE = "FIBINET_WEBHOOK"
MAX_TEXT_LENGTH = 3000
_TIMEOUT_SECONDS = 10
_ATTEMPT_DELAYS_SECONDS = (0, 1, 4)
_GROUP_MENTION = re.compile(r"@(?=(?:all|channel|everyone|here)\b)", re.IGNORECASE)


def post_event(event: EventName, text: str, **fields: object) -> bool:
    """Post `{"event": event, "text": text, **fields}` through the environment's proxy, if any.

    Returns:
        False if a webhook is set and did not accept the event. That never fails a run.
    """
    if not (url := os.environ.get(WEBHOOK_VARIABLE)):
        return True
    payload = {"event": event, "text": escape_chat_markup(text[:MAX_TEXT_LENGTH]), **fields}
    for delay in _ATTEMPT_DELAYS_SECONDS:
        time.sleep(delay)
        try:
            response = httpx.post(url, json=payload, timeout=_TIMEOUT_SECONDS)
        except (httpx.HTTPError, httpx.InvalidURL, ImportError, ValueError) as error:
            # The last two come from an unsupported proxy. The URL is a secret, which an error's
            # message may contain.
            cause = type(error).__name__
            continue
        if response.is_success:
            return True
        cause = f"HTTP {response.status_code}"
        if not response.is_server_error and response.status_code != httpx.codes.TOO_MANY_REQUESTS:
            break
    logger.warning('The "%s" event could not be posted to %s: %s.', event, WEBHOOK_VARIABLE, cause)
    return False


def escape_chat_markup(text: str) -> str:
    """Escape `text` so that a chat service shows values from the logs literally.

    Slack reads `<!channel>` and `<URL|label>` as markup, and displays the three escaped entities
    as characters. A zero-width space after `@` disables Mattermost's group mentions.
    """
    text = html.escape(escape_control_characters(text), quote=False)
    return _GROUP_MENTION.sub("@\N{ZERO WIDTH SPACE}", text)
