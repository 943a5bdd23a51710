"""Every address of the console. A GET changes nothing, and a POST starts one action."""

import asyncio
from collections.abc import Sequence
from functools import partial
from importlib.resources import files
from urllib.parse import quote

from aiohttp import web
from aiohttp.typedefs import Handler

from secure_fl.console import coordinator, datasets, privacy, runs, studies, withdrawing
from secure_fl.console.downloads import Offer, send
from secure_fl.console.pages import render
from secure_fl.console.parties import Party
from secure_fl.console.tasks import Action, Tasks
from secure_fl.console.visits import NotFound, Page, View, Visit
from secure_fl.console.words import explain

SITE: dict[str, View] = {
    "GET ": studies.overview,
    "GET join": studies.join_page,
    "POST join": studies.enrol,
    "POST refresh": studies.refresh,
    "GET studies/{study}": studies.page,
    "GET studies/{study}/plan": studies.plan,
    "POST studies/{study}/approve": studies.approve,
    "POST studies/{study}/decline": studies.decline,
    "POST studies/{study}/revoke": studies.revoke,
    "POST studies/{study}/forget": studies.forget,
    "GET runs/{run}": runs.page,
    "GET runs/{run}/results": runs.results,
    "GET runs/{run}/files/{file}": runs.file,
    "POST runs/{run}/audit": runs.audit,
    "POST runs/{run}/finish": runs.finish,
    "POST runs/{run}/go-on": runs.go_on,
    "GET datasets": datasets.overview,
    "POST datasets": datasets.add,
    "GET datasets/{dataset}": datasets.page,
    "GET datasets/{dataset}/files/{file}": datasets.file,
    "POST datasets/{dataset}/check/{study}": datasets.check,
    "POST datasets/{dataset}/labels": datasets.relabel,
    "POST datasets/{dataset}/remove": datasets.remove,
    "GET privacy": privacy.page,
    "GET withdraw": withdrawing.page,
    "POST withdraw/trace": withdrawing.trace,
    "POST withdraw": withdrawing.withdraw,
}
COORDINATOR: dict[str, View] = {
    "GET ": coordinator.page,
    "GET results": coordinator.results,
    "GET files/{file}": coordinator.file,
    "POST audit": coordinator.audit,
}

_ACTION_SECONDS = 20
_NOT_FOUND = "There is nothing at this address. It may have been removed, or replaced."


class Routes:
    def __init__(self, parties: Sequence[Party], root: str) -> None:
        self._parties, self._root, self._tasks = parties, root, Tasks()

    def table(self) -> list[web.RouteDef]:
        table = [web.get(self._root, self._first), web.get(f"{self._root}live.js", _script)]
        for party in self._parties:
            for key, view in (SITE if party.is_site else COORDINATOR).items():
                method, _, path = key.partition(" ")
                handler = partial(self._handle, party, view)
                table.append(web.route(method, self._base(party) + path, handler))
        return table

    def close(self) -> None:
        self._tasks.close()

    def _base(self, party: Party) -> str:
        return f"{self._root}{quote(party.key)}/"

    async def _first(self, request: web.Request) -> web.Response:
        return _see(self._base(self._parties[0]))

    async def _handle(self, party: Party, view: View, request: web.Request) -> web.StreamResponse:
        fields = await request.post()
        form = {name: value for name, value in fields.items() if isinstance(value, str)}
        try:
            answer = await asyncio.to_thread(view, Visit(party, request.match_info, form))
            if isinstance(answer, Offer):
                return await send(request, answer)
            if isinstance(answer, Action):
                return await self._act(party, answer, form)
            return await self._show(request, party, answer)
        except NotFound:
            return await self._problem(request, party, 404, _NOT_FOUND)
        except Exception as error:
            return await self._problem(request, party, 500, explain(error))

    async def _act(self, party: Party, action: Action, form: dict[str, str]) -> web.Response:
        number, task = self._tasks.start(party, action, form)
        if callable(action.work):
            await asyncio.to_thread(task.wait, _ACTION_SECONDS)
        done = not task.running and task.error is None
        page = action.then if done and action.then is not None else action.page
        return _see(f"{self._base(party)}{page}?task={number}")

    async def _show(
        self, request: web.Request, party: Party, page: Page, status: int = 200
    ) -> web.Response:
        here = request.raw_path.partition("?")[0].removeprefix(self._base(party))
        task = self._tasks.for_page(party, here, request.query.get("task", ""))
        frame = {
            "root": self._root,
            "base": self._base(party),
            "here": here,
            "party": party,
            "parties": {self._base(each): each for each in self._parties},
            "task": task,
            "typed": task.typed if task and task.error else {},
        }
        text = await asyncio.to_thread(render, page.template, **frame, **page.context)
        return web.Response(status=status, text=text, content_type="text/html")

    async def _problem(
        self, request: web.Request, party: Party, status: int, text: str
    ) -> web.Response:
        page = Page("problem.html", {"missing": status < 500, "text": text})
        return await self._show(request, party, page, status)

    @web.middleware
    async def errors(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Give what aiohttp refuses by itself a page with a way back."""
        try:
            return await handler(request)
        except web.HTTPRequestEntityTooLarge as error:
            status, text = error.status, "The form holds too much text, so nothing was changed."
        except web.HTTPClientError as error:
            status, text = error.status, _NOT_FOUND
        own = (each for each in self._parties if request.raw_path.startswith(self._base(each)))
        return await self._problem(request, next(own, self._parties[0]), status, text)


def _see(address: str) -> web.Response:
    return web.Response(status=303, headers={"Location": address})


async def _script(request: web.Request) -> web.Response:
    script = files("secure_fl.console").joinpath("static", "live.js").read_bytes()
    return web.Response(body=script, content_type="text/javascript")
