"""The limits under which workers start trials, which all processes share through the study's journal."""

from pydantic import BaseModel, Field


class BudgetState(BaseModel, frozen=True, validate_by_name=True, serialize_by_alias=True):
    """The study's user attribute `limits`. The defaults allow no trial, and fill in keys that earlier formats lack."""

    max_trial_count: int = Field(default=0, alias="trials")
    timeout_seconds: float = Field(default=0, alias="timeout")  # 0 means no timeout
    first_trial_number: int = Field(default=0, alias="first")  # the first trial to start under this budget
    id: str = "format-2"  # names the countdown file
    max_failure_count: int = Field(default=0, alias="failures")  # counts the failures under earlier budgets too
    wall_clock_deadline: float | None = Field(default=None, alias="deadline")  # only format 2 stored one
