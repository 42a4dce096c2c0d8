"""The OpenAPI description of the gateway."""

from importlib.metadata import version
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from brigand.gateway import messages

CHOOSE, REWARD, EVALUATE = "/v1/experiments/{name}/choose", "/v1/reward", "/ofrep/v1/evaluate/flags/{name}"

_REFERENCE = "#/components/schemas/{model}"
_FAULTS = {
    400: "The request is wrong.",
    401: "The secret is wrong or missing.",
    403: "A gateway with no secret takes no calls from web pages.",
    404: "The server has no live experiment of that name.",
    413: "The body is too large.",
    503: "Not now; the same request may succeed later.",
}
_EVALUATION_FAULTS = {status: _FAULTS[status] for status in (400, 401, 403, 404)} | {500: _FAULTS[503]}
# For each path: its operation's name and summary, and the models of its request, answer and faults.
_CALLS: dict[str, tuple[str, str, type[BaseModel], type[BaseModel], type[BaseModel]]] = {
    CHOOSE: ("choose", "Choose an arm.", messages.ChooseRequest, messages.Decision, messages.ErrorBody),
    REWARD: (
        "reward",
        "Report how a decision turned out.",
        messages.RewardRequest,
        messages.Receipt,
        messages.ErrorBody,
    ),
    EVALUATE: (
        "evaluate",
        "Choose an arm, by OpenFeature's remote evaluation protocol.",
        messages.EvaluationRequest,
        messages.Evaluation,
        messages.EvaluationFailure,
    ),
}


def description() -> dict[str, Any]:
    paths, models = {}, set[type[BaseModel]]()
    for path, (name, summary, request, answer, fault) in _CALLS.items():
        models |= {request, answer, fault}
        faults = _EVALUATION_FAULTS if path == EVALUATE else _FAULTS
        experiment = {"name": "name", "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}
        operation = {
            "operationId": name,
            "summary": summary,
            "parameters": [] if path == REWARD else [experiment | {"description": "The experiment."}],
            "requestBody": {"required": path == REWARD, **_json(request)},
            "responses": {
                "200": {"description": "Done.", **_json(answer)},
                **{str(status): {"description": meaning, **_json(fault)} for status, meaning in faults.items()},
            },
        }
        paths[path] = {"post": operation}
    _, schemas = models_json_schema([(model, "validation") for model in models], ref_template=_REFERENCE)
    secret = {"type": "http", "scheme": "bearer", "description": "The secret in agent.url, between // and @."}
    return {
        "openapi": "3.1.0",
        "info": {"title": "brigand gateway", "version": version("brigand")},
        "paths": paths,
        "security": [{"secret": []}],
        "components": {"schemas": schemas["$defs"], "securitySchemes": {"secret": secret}},
    }


def _json(model: type[BaseModel]) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": {"$ref": _REFERENCE.format(model=model.__name__)}}}}
