"""The HTTP routes, and the limits that guard them."""

import asyncio
import hashlib
import json
import re
from base64 import b64encode
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import BytesIO
from ipaddress import ip_address
from pathlib import Path
from secrets import compare_digest
from typing import Annotated, Any
from urllib.parse import urlsplit

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import HTMLResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect

from cmt_dense import __version__
from cmt_dense.data.problems import printable
from cmt_dense.errors import UserError
from cmt_dense.inference.predictor import Predictor
from cmt_dense.media.header import OVER_LIMIT, Encoded
from cmt_dense.media.images import read_header
from cmt_dense.options.commands import ServeOptions
from cmt_dense.serving import schemas

TOKEN_VARIABLE = "CMT_DENSE_TOKEN"

_PAGE = Path(__file__).with_name("page.html")
_UNNAMED = "image"
_SECONDS_FOR_BODY = 120
_HELD_BODIES = 8  # the waiting requests may hold this many times `max_bytes` between them
_PICTURE_SIDE = 1024
_CLOSE = {"Connection": "close"}  # or the rest of a refused body would still be read
_BUSY = {"Retry-After": "1"}


def create_app(predictor: Predictor, limits: ServeOptions, token: str | None = None) -> FastAPI:
    # FastAPI's own pages load their scripts from another host.
    app = FastAPI(title="cmt-dense", version=__version__, docs_url=None, redoc_url=None)
    guard = [Depends(_requiring(token) if token else _require_local)]
    queue = _Queue(limits, predictor.trained.record.pixels.count)
    page = _PAGE.read_text(encoding="utf-8")
    posted: dict[str, Any] = {"dependencies": guard, "responses": schemas.refusals()}

    def rows(image: Encoded) -> Any:
        origin = {"image_id": 1, "file_name": image.name}
        return [origin | row for row in predictor(image).rows(predictor.category_ids)]

    def picture(image: Encoded) -> Any:
        result = next(predictor.predict(image, progress=False))
        if result.prediction is None or result.image is None:
            raise UserError(result.error)
        drawn = result.prediction.draw(result.image, _PICTURE_SIDE)
        drawn.save(file := BytesIO(), "JPEG", quality=92, subsampling=0)
        url = f"data:image/jpeg;base64,{b64encode(file.getvalue()).decode()}"
        return {"picture": url, "tally": result.prediction.tally()}

    @app.post(
        "/predict", response_model=list[schemas.Row], openapi_extra=schemas.IMAGE_BODY, **posted
    )
    async def predict(request: Request) -> Response:
        """Returns the rows that `cmt-dense predict` writes into predictions.json."""
        return await queue.answer(request, rows)

    @app.post(
        "/picture", response_model=schemas.Picture, openapi_extra=schemas.IMAGE_BODY, **posted
    )
    async def draw(request: Request) -> Response:
        """Returns the image with its result drawn on it."""
        return await queue.answer(request, picture)

    @app.get("/model", dependencies=guard, responses=schemas.refusals(401, 403))
    async def model() -> schemas.ModelFacts:
        """Returns the task, the classes, the threshold and the limits."""
        names = zip(predictor.category_ids, predictor.classes, strict=True)
        return schemas.ModelFacts(
            task=predictor.task,
            categories=[schemas.Category(id=key, name=name) for key, name in names],
            threshold=None if predictor.trained.threshold is None else predictor.threshold,
            limits=schemas.Limits.model_validate(limits, from_attributes=True),
        )

    @app.get("/health")
    async def health() -> schemas.Health:
        """Answers once the model is loaded, however busy it is. It needs no token."""
        return schemas.Health(status="ok")

    @app.get("/", include_in_schema=False)
    async def home() -> HTMLResponse:
        return HTMLResponse(page, headers={"Content-Security-Policy": _policy_for(page)})

    return app


def _policy_for(page: str) -> str:
    """Lets the page run only its own script and style, and reach only this server."""
    rules = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    for tag, text in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        digest = b64encode(hashlib.sha256(text.encode()).digest()).decode()
        rules.append(f"{tag}-src 'sha256-{digest}'")
    return "; ".join(rules)


def _requiring(token: str) -> Callable[..., Awaitable[None]]:
    bearer = HTTPBearer(scheme_name="token", auto_error=False)

    async def check(given: Annotated[HTTPAuthorizationCredentials | None, Depends(bearer)]) -> None:
        if not (given and compare_digest(given.credentials.encode(), token.encode())):
            cause = "this server needs its token, in the header Authorization: Bearer TOKEN"
            raise HTTPException(401, cause, {"WWW-Authenticate": "Bearer"})

    return check


async def _require_local(request: Request) -> None:
    """Without a token, refuses what another site's page has made a browser send."""
    host = request.headers.get("host", "")
    origin = request.headers.get("origin")
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        is_own_page = origin is None or urlsplit(origin).netloc == host
        if is_own_page and (name == "localhost" or ip_address(name).is_loopback):
            return
    raise HTTPException(
        403,
        f"without a token in {TOKEN_VARIABLE}, this server answers only this machine, as localhost",
    )


class _Queue:
    """Admits requests up to the limits, and passes them through the model one at a time."""

    def __init__(self, limits: ServeOptions, bands: int) -> None:
        self._bands = bands
        self._limits = limits
        self._requests = 0
        self._bytes = 0
        self._worker = ThreadPoolExecutor(1)

    async def answer(self, request: Request, work: Callable[[Encoded], Any]) -> Response:
        if self._requests > self._limits.max_waiting:
            raise HTTPException(
                503, f"{self._limits.max_waiting} requests are waiting already", _BUSY
            )
        chunks: list[bytes] = []
        self._requests += 1
        try:
            async with asyncio.timeout(_SECONDS_FOR_BODY):
                await self._receive(request, chunks)
            image = await _image_in(request, b"".join(chunks))
            text = await asyncio.wrap_future(self._worker.submit(self._run, work, image))
        except TimeoutError:
            raise HTTPException(408, f"the body took over {_SECONDS_FOR_BODY} s", _CLOSE) from None
        except ClientDisconnect:
            raise HTTPException(400, "the body was cut short") from None
        finally:
            self._requests -= 1
            self._bytes -= sum(map(len, chunks))
        return Response(text, media_type="application/json")

    async def _receive(self, request: Request, chunks: list[bytes]) -> None:
        most = self._limits.max_bytes
        too_large = HTTPException(413, f"the body is over the limit of {most:,} bytes", _CLOSE)
        if int(request.headers.get("content-length", 0)) > most:
            raise too_large
        size = 0
        async for chunk in request.stream():
            chunks.append(chunk)
            size += len(chunk)
            self._bytes += len(chunk)
            if size > most:
                raise too_large
            if self._bytes > _HELD_BODIES * most:
                raise HTTPException(503, "too many bytes are waiting already", _BUSY | _CLOSE)

    def _run(self, work: Callable[[Encoded], Any], image: Encoded) -> str:
        try:
            header = read_header(image)
            width, height = header.displayed
            if header.pages > 1 and not header.gives_extra_bands(self._bands):
                raise UserError(f"{image}: has {header.pages} pages. Send one at a time")
            # An image of many bands takes the memory of several in colour.
            if width * height * max(1, header.bands / 4) > (most := self._limits.max_pixels):
                cause = f"{image}: is {width} by {height}, over the limit of {most:,} pixels"
                raise HTTPException(413, printable(cause))
            return json.dumps(work(image))
        except UserError as error:
            raise HTTPException(
                413 if OVER_LIMIT in str(error) else 400, printable(str(error))
            ) from None


async def _image_in(request: Request, body: bytes) -> Encoded:
    """Returns the body, or the file in it if it is a form. A file's name is only ever text."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        if not body:
            raise HTTPException(400, "the body is empty. Send an image file, or a form with one")
        return Encoded(_UNNAMED, body)

    async def replay() -> dict[str, Any]:
        return {"type": "http.request", "body": body}

    async with Request(request.scope, replay).form(max_files=1) as form:
        for _, value in form.multi_items():
            if isinstance(value, UploadFile):
                return Encoded(value.filename or _UNNAMED, await value.read())
    raise HTTPException(400, "the form holds no file")
