"""The gate inside your own web app: a refused model stops the start-up, and all requests share one engine.

    pip install 'enginecheck[serve]'
    MODEL=HuggingFaceTB/SmolLM2-135M-Instruct uvicorn --app-dir examples own_app:app
    curl -N 'localhost:8000/ask?question=Where+is+Paris'
    curl 'localhost:8000/mood?text=What+a+lovely+day'

For OpenAI's routes alone, run `enginecheck serve`. `enginecheck.serve.create_app` gives them as an app to mount.
"""

import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

import enginecheck


@asynccontextmanager
async def lifespan(app: Starlette) -> AsyncIterator[dict[str, enginecheck.Engine]]:
    with enginecheck.load(os.environ["MODEL"]) as engine:  # or raises Refused, with every reason
        yield {"engine": engine}


async def ask(request: Request) -> Response:
    # `stream` tokenises on the calling thread, and raises there for a bad argument or a full queue.
    stream = await run_in_threadpool(request.state.engine.stream, request.query_params.get("question", ""))

    async def text() -> AsyncIterator[str]:
        async with stream:  # cancels the request if its client goes
            async for event in stream:
                yield event.text

    return StreamingResponse(text(), media_type="text/plain")


async def mood(request: Request) -> Response:
    prompt = f"Is this text happy or sad? {request.query_params.get('text', '')}"
    reply = await request.state.engine.acomplete(prompt, schema={"enum": ["happy", "sad"]}, max_tokens=None)
    return JSONResponse({"mood": json.loads(reply.text)})


def turned_away(request: Request, error: Exception) -> Response:
    return JSONResponse({"error": str(error)}, 503 if isinstance(error, enginecheck.Busy) else 400)


app = Starlette(
    routes=[Route("/ask", ask), Route("/mood", mood)],
    lifespan=lifespan,
    exception_handlers={ValueError: turned_away, enginecheck.Busy: turned_away},
)
