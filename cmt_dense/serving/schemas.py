"""The shapes of the requests and the answers, for the OpenAPI description."""

from typing import Any

from pydantic import BaseModel, Field

_FILE = {"type": "string", "format": "binary"}
_FORM = {"type": "object", "properties": {"file": _FILE}, "required": ["file"]}
IMAGE_BODY = {
    "requestBody": {
        "required": True,
        "description": "An image file: as the body itself, or as the one file of a form",
        "content": {
            "application/octet-stream": {"schema": _FILE},
            "multipart/form-data": {"schema": _FORM},
        },
    }
}


class Refusal(BaseModel):
    detail: str = Field(description="The cause")


def refusals(*codes: int) -> dict[int | str, dict[str, Any]]:
    causes = {
        400: "The request holds no image that the model can take",
        401: "The token is missing or wrong",
        403: "The request comes by another name than this machine's own, and there is no token",
        408: "The body came too slowly",
        413: "The body has too many bytes, or the image too many pixels",
        503: "Too many requests are waiting",
    }
    return {code: {"model": Refusal, "description": causes[code]} for code in codes or causes}


class Health(BaseModel):
    status: str


class Category(BaseModel):
    id: int
    name: str


class Limits(BaseModel):
    max_bytes: int
    max_pixels: int
    max_waiting: int


class ModelFacts(BaseModel):
    task: str
    categories: list[Category]
    threshold: float | None = Field(description="A detector's least score worth showing")
    limits: Limits


class Mask(BaseModel):
    """COCO's run-length encoding."""

    size: tuple[int, int] = Field(description="The height and the width")
    counts: str


class Guess(BaseModel):
    category_id: int
    name: str
    score: float


class Row(BaseModel):
    """An object, an image's class, or one class's pixels."""

    image_id: int
    file_name: str
    category_id: int
    score: float | None = None
    bbox: tuple[float, float, float, float] | None = Field(None, description="x, y, width, height")
    segmentation: Mask | None = None
    mask_score: float | None = None
    name: str | None = Field(None, description="From a classifier")
    top: list[Guess] | None = Field(None, description="A classifier's five likeliest classes")


class Picture(BaseModel):
    picture: str = Field(description="A JPEG with the result drawn on it, as a data: URL")
    tally: dict[str, float] = Field(description="Each class's count, share or probability")
