"""The ASGI application: the API, the page and the libraries that the page loads."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI, Security
from fastapi.responses import FileResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from pathembed.web.api import cohort, scores, search, slides, tissue
from pathembed.web.api import collection as collection_routes
from pathembed.web.atlas import ServedAtlas
from pathembed.web.errors import RESPONSES, install_error_handlers
from pathembed.web.guard import Guard, token_or_new
from pathembed.web.transfers import LIMITS

_STATIC = Path(__file__).parent / "static"


def create_app(
    collection: Path | str,
    *,
    model: Path | str | None = None,
    same_encoder: bool = False,
    label: str | None = None,
    token: str | None = None,
    allowed_hosts: Sequence[str] = (),
    triton: str | None = None,
    device: str = "auto",
    repository: Path | str | None = None,
) -> FastAPI:
    """Open a collection and its encoder. The arguments are the options of `pathembed ui`.

    Every request needs the `token`. If none is given, a new one is in `app.state.token`.
    """
    token = token_or_new(token)
    atlas = ServedAtlas(
        collection,
        model=model,
        same_encoder=same_encoder,
        label=label,
        triton=triton,
        device=device,
        repository=repository,
    )

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with closing(atlas):
            yield

    app = FastAPI(
        title="pathembed",
        version=version("pathembed"),
        summary="Similar-case search and slide scores. For research use, not for diagnosis.",
        description=f"{LIMITS} Coordinates are level-0 pixels.",
        lifespan=lifespan,
        responses=RESPONSES,
        # The guard checks the token. This only tells clients of it.
        dependencies=[Security(HTTPBearer(auto_error=False))],
        generate_unique_id_function=lambda route: route.name,
        # The stock pages load from a CDN.
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.atlas, app.state.token = atlas, token
    install_error_handlers(app)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=LIMITS.request_bytes)
    app.add_middleware(Guard, token=token, allowed_hosts=allowed_hosts)
    for routes in (search, slides, scores, cohort, tissue, collection_routes):
        app.include_router(routes.router, prefix="/api")
    _add_pages(app)
    return app


def _add_pages(app: FastAPI) -> None:
    @app.get("/", include_in_schema=False)
    def page() -> FileResponse:
        return FileResponse(_STATIC / "index.html")

    @app.get("/docs", include_in_schema=False)
    def docs() -> FileResponse:
        return FileResponse(_STATIC / "docs.html")

    app.mount("/static", StaticFiles(directory=_STATIC))
    app.mount("/leaflet", StaticFiles(packages=[("xstatic.pkg.leaflet", "data")]))
    app.mount("/swagger", StaticFiles(packages=[("fastapi_swagger", "resources")]))
