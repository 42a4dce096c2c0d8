"""What callers send and get. These models check the requests, and the OpenAPI description is made from them."""

from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from brigand.common.errors import InputError

Feature = str | bool | float | int | None


class MalformedError(InputError):
    """The body is not the JSON that the call takes."""


class Request(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class ChooseRequest(Request):
    context: dict[str, Feature] | None = Field(None, description="What is known of the visitor.")
    among: list[str] | None = Field(None, description="The arms that may be chosen. Default: all that are active.")
    previous: str | None = Field(None, description="This visitor's last token, to get the same decision again.")


class RewardRequest(Request):
    token: str = Field(description="As it came with the decision, from any gateway or Agent of the same server.")
    reward: float | bool = Field(description="Within the experiment's reward range. true is 1, and false is 0.")


class EvaluationContext(Request):
    """Every other attribute that is text, a number or a boolean is a feature."""

    model_config = ConfigDict(extra="allow")

    targetingKey: str | int | None = Field(None, description="The visitor, who keeps their arm. Never a feature.")
    among: list[str] | None = None
    previous: str | None = None

    def features(self) -> dict[str, Any]:
        return {key: value for key, value in (self.model_extra or {}).items() if isinstance(value, str | int | float)}


class EvaluationRequest(Request):
    model_config = ConfigDict(extra="ignore")

    context: EvaluationContext | None = None


class Decision(BaseModel):
    arm: str
    probability: float = Field(description="The chance with which this arm was chosen.")
    token: str = Field(description="URL-safe text by which to reward this decision.")


class Receipt(BaseModel):
    accepted: bool
    reason: Literal["duplicate", "expired"] | None = Field(description="Why the reward changed nothing.")


class ErrorBody(BaseModel):
    error: str = Field(description="The cause and the fix, in one line.")


class EvaluationMetadata(BaseModel):
    token: str
    probability: float


class Evaluation(BaseModel):
    key: str
    value: str
    variant: str
    reason: Literal["SPLIT"]
    metadata: EvaluationMetadata


class EvaluationFailure(BaseModel):
    key: str
    errorCode: Literal["PARSE_ERROR", "INVALID_CONTEXT", "FLAG_NOT_FOUND", "GENERAL"]
    errorDetails: str


Model = TypeVar("Model", bound=Request)


def parsed(model: type[Model], body: bytes) -> Model:
    """No body is an empty object."""
    try:
        return model.model_validate_json(body or b"{}")
    except ValidationError as error:
        problem = error.errors(include_url=False)[0]
    fields = ", ".join(model.model_fields)
    if not problem["loc"]:
        raise MalformedError(f"the body must be a JSON object with {fields}: {problem['msg']}")
    field = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        raise InputError(f"unknown field {field!r:.80}; the fields are {fields}")
    if problem["type"] == "missing":
        raise InputError(f"{field} is missing; send a JSON object with {fields}")
    kinds = _KINDS.get(str(problem["loc"][1]) if model is EvaluationRequest and problem["loc"][1:] else field)
    raise InputError(f"{problem['input']!r:.80} does not fit: {kinds}")


_KINDS = {
    "context": "context must be an object whose values are text, finite numbers, booleans or null",
    "among": "among must be a list of names",
    "previous": "previous must be a token",
    "token": "token must be text",
    "reward": "reward must be a finite number",
    "targetingKey": "targetingKey must be text",
}
