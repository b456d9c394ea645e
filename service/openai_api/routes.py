"""All that `/v1` answers."""

from fastapi import APIRouter, HTTPException, Request

from ..http.openai_errors import PREFIX
from . import checkpoints, events, files, grading, jobs

router = APIRouter(prefix=PREFIX, tags=["openai"])

for routes in (files, jobs, events, checkpoints, grading):
    router.include_router(routes.router)


@router.api_route("/{path:path}", methods=["GET", "POST", "PUT", "PATCH", "DELETE"], include_in_schema=False)
async def refuse_the_rest(path: str, request: Request) -> None:
    message = "is not supported. Of OpenAI's API, this service has files, fine-tuning jobs and graders."
    raise HTTPException(404, f"{request.method} {PREFIX}/{path[:200]} {message}")
