"""Fill a store with no gateway, and with the rows that a gateway would write."""

from msgspec.structs import replace

from rollfit.gateway.episode import Episode
from rollfit.store.delta import Texts
from rollfit.store.tables import Tables


class Filler(Tables):
    """Gives each call its link, and stores its prompt as an addition to an earlier one."""

    def __init__(self, db):
        super().__init__(db)
        self._episodes = {}

    def insert(self, new):
        call = new.call
        if call.rollout_id is None:
            return super().insert(new)
        name = (call.rollout_id, call.attempt_id, new.era)
        episode, earlier = self._episodes.get(name) or (Episode(), {})
        texts = Texts(new.prompt_ids, new.request)
        expected = episode.parent_by_reply(call.mode, call.lineage)
        placement = episode.add(call, texts, expected=expected, at_hand=earlier)
        earlier[len(episode.calls) - 1] = texts
        self._episodes[name] = episode, {tip: earlier[tip] for tip in episode.tips}
        placed = new._replace(
            call=replace(call, link=placement.link),
            ids_base=placement.ids_base,
            request_base=placement.request_base,
        )
        return super().insert(placed)

    def check_count(self, episode, calls):
        """A finish calls this."""
        self._episodes.pop((episode.rollout_id, episode.attempt_id or None, episode.era), None)
        super().check_count(episode, calls)
