"""OpenAI's own client, pointed at a test's server."""

from contextlib import contextmanager

import openai
import pytest

from tuneyard.service.http.bodies import MAX_BODY_BYTES

MOST_UPLOAD_BYTES = 2 * MAX_BODY_BYTES
RATE = 10

# The SDK marks its fine-tuning methods so.
ignoring_deprecation = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def sdk_for(url, key="a-test-key", **options):
    """It refuses any answer that does not fit the SDK's types."""
    return openai.OpenAI(
        base_url=f"{url}/v1",
        api_key=key,
        http_client=openai.DefaultHttpxClient(trust_env=False, **options),
        _strict_response_validation=True,
    )


def upload(sdk, content=b"{}", name="a.jsonl", **options):
    return sdk.files.create(file=(name, content), **{"purpose": "fine-tune"} | options)


@contextmanager
def refused(status, param=None, saying=""):
    with pytest.raises(openai.APIStatusError) as caught:
        yield
    error = caught.value
    assert set(error.body) == {"message", "type", "param", "code"}
    assert (error.status_code, error.param, error.type) == (status, param, "invalid_request_error"), error.body
    assert saying in error.body["message"]
    assert error.request.headers["x-stainless-retry-count"] == "0"
