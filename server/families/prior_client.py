"""Between a server's experiments and the prior service: it fetches their priors, and delivers their evidence."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

from brigand.common.errors import AccessError, BrigandError, ConflictError, InputError, NotFoundError, UnavailableError
from brigand.common.rpc import methods
from brigand.common.rpc.connection import Connection
from brigand.common.rpc.methods import Method, Reply, Request
from brigand.proto.experiment_pb2 import Definition
from brigand.proto.families_pb2 import Delivery, FamilyQuery, Prior
from brigand.server.families.deliveries import delivery_of, request_for
from brigand.server.families.service import FamilyService
from brigand.server.families.store import FamilyStore
from brigand.server.storage.committer import GroupCommitter
from brigand.server.storage.store import OutboxEntry

log = logging.getLogger(__name__)

DELIVER_EVERY_S = 2.0
# Deliveries take no more than this share of the server's time, however many experiments are running.
MOST_BUSY = 0.1
LONGEST_PAUSE_S = 30.0
# How long a caller waits for the outbox to be delivered first.
CATCH_UP_S = 10.0


class PriorClient:
    def __init__(self, committer: GroupCommitter, service: FamilyService | Connection) -> None:
        self._committer, self._service = committer, service
        self._store = committer.experiments.store
        self._delivering = asyncio.Lock()
        # Why the last delivery failed, until one succeeds.
        self._last_error = ""

    async def call(self, method: Method[Request, Reply], request: Request) -> Reply:
        return await asyncio.to_thread(self._service.call, method, request)

    async def relay(self, method: Method[Request, Reply], request: Request) -> Reply:
        """A client's call. One that looks at families sees all that this server has acknowledged."""
        if isinstance(request, FamilyQuery):
            await self._catch_up(request.family)
        try:
            return await self.call(method, request)
        except AccessError as error:
            raise AccessError(f"the prior service refused this server ({error}); call that service itself") from None
        except UnavailableError as error:
            raise UnavailableError(f"the prior service is away: {error}") from None

    async def prior_for(self, definition: Definition) -> Prior:
        """Flat, and saying so, if the service is away."""
        await self._catch_up(definition.settings.family)
        try:
            prior = await self.call(methods.ASK, request_for(definition))
        except (ConflictError, InputError):
            raise
        except BrigandError as error:
            prior = Prior(note=f"The prior is flat: the prior service was away ({error}). It gets the evidence later.")
            log.warning("%s: %s", definition.name, prior.note)
        prior.asked_at = time.time()
        return prior

    async def _catch_up(self, family: str) -> None:
        """Empty the outbox now, as far as that is quick, so that the next answer reflects it."""
        with suppress(TimeoutError):
            async with asyncio.timeout(CATCH_UP_S):
                await self.deliver(family)

    async def deliver(self, family: str | None = None) -> None:
        """The outbox entries for one family, or for all. An entry that cannot be delivered stays there."""
        try:
            for entry in await self._store.run(self._store.outbox, family):
                async with self._delivering:
                    await self._deliver_one(entry)
                self._last_error = ""
        except BrigandError as error:
            if str(error) != self._last_error:
                log.warning("evidence for families is kept until it can be delivered: %s", error)
            self._last_error = str(error)

    async def _deliver_one(self, entry: OutboxEntry) -> None:
        delivery = Delivery.FromString(entry.final_evidence)
        if not entry.final_evidence:
            try:
                coordinator = await self._committer.experiments.get(entry.uid)
            except NotFoundError:
                return  # It has just been deleted, and the next delivery finds its final evidence.
            delivery = delivery_of(coordinator)
            await self._committer.stored(coordinator)
        delivery.age += time.time()
        try:
            await self.call(methods.GIVE, delivery)
        except (ConflictError, InputError) as error:
            log.warning("the family %s will not take the evidence of task %x: %s", delivery.family, entry.uid, error)
        await self._store.run(self._store.mark_delivered, entry)

    async def deliver_regularly(self) -> None:
        while True:
            started = time.monotonic()
            try:
                await self.deliver()
            except Exception:
                log.exception("delivering evidence failed")
            await asyncio.sleep(min(max(DELIVER_EVERY_S, (time.monotonic() - started) / MOST_BUSY), LONGEST_PAUSE_S))


@asynccontextmanager
async def open_prior_client(committer: GroupCommitter, priors: str | os.PathLike[str]) -> AsyncIterator[PriorClient]:
    """`priors` is a folder to keep families in, or a prior service's join URL or URL file."""
    is_folder = os.path.isdir(priors)  # noqa: PTH112 - Path.is_dir raises on a URL too long to be a file's name.
    with closing(FamilyService(FamilyStore.in_folder(Path(priors))) if is_folder else Connection(priors)) as service:
        prior_client = PriorClient(committer, service)
        deliveries = asyncio.create_task(prior_client.deliver_regularly())
        try:
            yield prior_client
        finally:
            deliveries.cancel()
            # The server's own store may be about to go, as that of `brigand run` does.
            if is_folder:
                await prior_client.deliver()
