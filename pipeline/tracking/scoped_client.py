"""An MLflow client whose options (retries, progress bar, printed URLs) apply only to its own calls.

MLflow reads these options only from environment variables, which would also affect the caller's own clients. This
module therefore patches the private `get` method of MLflow's variable objects.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from mlflow import MlflowClient, environment_variables

_SCOPED_DEFAULTS = {
    # Retrying a request that did arrive would create a run twice. The writer queries MLflow before it resends.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": 0,
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": False,
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": True,
}
_is_in_scope = ContextVar("is_in_scope", default=False)


def _get_variable_value(variable: Any) -> Any:
    """Return the value of MLflow's environment `variable`, with densesweep's default inside a ScopedClient's call."""
    if _is_in_scope.get() and not variable.defined:
        return _SCOPED_DEFAULTS[variable.name]
    return type(variable).get(variable)


for _variable in (getattr(environment_variables, name) for name in _SCOPED_DEFAULTS):
    _variable.get = functools.partial(_get_variable_value, _variable)


class ScopedClient:
    """A proxy that forwards each method call to `client`, with densesweep's defaults in effect during the call."""

    def __init__(self, client: MlflowClient) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._client, name)

        @functools.wraps(method)
        def call_in_scope(*arguments: Any, **options: Any) -> Any:
            with _is_in_scope.set(True):
                return method(*arguments, **options)

        return call_in_scope
